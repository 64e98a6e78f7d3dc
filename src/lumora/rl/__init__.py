"""Environments and reinforcement learning inside the graph."""

from lumora.rl._advantages import advantages
from lumora.rl._classic import CartPole, Pendulum
from lumora.rl._environment import Box, Discrete, Environment
from lumora.rl._ppo import PPO, PPOState, Progress
from lumora.rl._rollout import Episodes, Transitions, rollout, start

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
