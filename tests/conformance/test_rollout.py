"""A policy and an environment in one scan, replayed step by step in Gymnasium."""

import gymnasium
import numpy as np

import lumora as lm
from lumora import rl

STEPS, INSTANCES, LIMIT = 40, 5, 14
ENVIRONMENT = rl.CartPole(max_steps=LIMIT)
RNG = np.random.default_rng(0)
FIRST, SECOND = (RNG.standard_normal(shape, np.float32) for shape in [(4, 8), (8, 2)])
NOISE = 3 * RNG.standard_normal((STEPS, INSTANCES, 2), np.float32)


def run(episodes, key, noise):
    def policy(observation, noise):
        return lm.argmax(lm.tanh(observation @ FIRST) @ SECOND + noise)

    return rl.rollout(ENVIRONMENT, policy, episodes, key, STEPS, noise=noise)[1]


def test_a_rollout_follows_gymnasium(device):
    episodes = rl.start(ENVIRONMENT, lm.random.key(0), INSTANCES)
    found = lm.compile(run, device=device)(episodes, lm.random.key(1), NOISE)
    observations, *fields = (np.asarray(x) for x in found[:-1])
    env = gymnasium.make("CartPole-v1", max_episode_steps=LIMIT)
    for instance in range(INSTANCES):
        done = True
        for step in range(STEPS):
            if done:
                # Only an episode's start is taken from our side.
                observation, total, length = observations[step, instance], 0, 0
                assert np.abs(observation).max() <= 0.05
                env.reset(seed=0)
                env.unwrapped.state = observation.astype(float)
            np.testing.assert_allclose(observations[step, instance], observation, atol=1e-4)
            action = np.argmax(np.tanh(observation @ FIRST) @ SECOND + NOISE[step, instance])
            observation, reward, terminated, truncated, _ = env.step(action)
            total, length, done = total + reward, length + 1, terminated or truncated
            expected = (action, reward, observation, terminated, truncated, total, length)
            np.testing.assert_allclose(
                np.hstack([x[step, instance] for x in fields]), np.hstack(expected), atol=1e-4
            )
    terminated, truncated = np.asarray(found.terminated), np.asarray(found.truncated)
    assert (terminated & ~truncated).any() and (truncated & ~terminated).any()
