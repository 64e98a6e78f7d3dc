"""Reinforcement learning in which environments, rollouts and PPO compile into one program."""

from lumora.rl.classic import CartPole, Pendulum
from lumora.rl.environment import Box, Discrete, Environment
from lumora.rl.ppo import PPO, PPOState, Progress
from lumora.rl.rollouts import Episodes, Transitions, advantages, rollout, start

__all__ = [
    "PPO",
    "Box",
    "CartPole",
    "Discrete",
    "Environment",
    "Episodes",
    "PPOState",
    "Pendulum",
    "Progress",
    "Transitions",
    "advantages",
    "rollout",
    "start",
]
