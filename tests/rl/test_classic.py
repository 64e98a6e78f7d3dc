"""CartPole and Pendulum against Gymnasium's."""

import gymnasium
import numpy as np
import pytest

import lumora as lm
from lumora import rl

# With the reach of the states and actions to try, which is beyond every limit.
CASES = {
    "CartPole-v1": (rl.CartPole(), [3, 3, 0.3, 3], lambda rng, n: rng.integers(2, size=n)),
    "Pendulum-v1": (rl.Pendulum(), [20, 8], lambda rng, n: rng.uniform(-3, 3, (n, 1))),
}


def theirs(env, state, action):
    env.reset(seed=0)
    env.state = state.astype(float)
    return env.step(action)[:3]


@pytest.mark.parametrize("name", CASES)
def test_transitions_rewards_and_ends(name):
    environment, reach, draw = CASES[name]
    rng, key = np.random.default_rng(0), lm.random.key(0)
    states = (rng.uniform(-1, 1, (500, len(reach))) * reach).astype(np.float32)
    actions = draw(rng, 500)
    actions = actions.astype(np.float32) if actions.dtype == float else actions
    kind = type(environment.reset(key))

    def ours(state, action):
        state, reward, terminated = environment.step(kind(*state), action, key)
        return environment.observe(state), reward, terminated

    env = gymnasium.make(name).unwrapped
    expected = zip(*(theirs(env, *pair) for pair in zip(states, actions, strict=True)), strict=True)
    for found, wanted in zip(lm.vmap(ours)(states, actions), expected, strict=True):
        np.testing.assert_allclose(np.asarray(found, float), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_starts_are_distributed_alike(name):
    environment, env, count = CASES[name][0], gymnasium.make(name).unwrapped, 3000
    ours = np.stack(rl.start(environment, lm.random.key(0), count).state, axis=1)
    env.reset(seed=0)
    expected = np.array([(env.reset(), env.state)[1] for _ in range(count)])
    reach = np.abs(expected).max(axis=0)
    np.testing.assert_allclose(np.abs(ours).max(axis=0), reach, rtol=0.005)
    np.testing.assert_allclose(np.sort(ours, 0) / reach, np.sort(expected, 0) / reach, atol=0.1)
    np.testing.assert_allclose(np.corrcoef(ours.T), np.eye(len(reach)), atol=0.06)


def test_limits_and_actions():
    cart, pendulum = gymnasium.make("CartPole-v1"), gymnasium.make("Pendulum-v1")
    assert rl.CartPole().max_steps == cart.spec.max_episode_steps
    assert rl.CartPole().actions == rl.Discrete(cart.action_space.n)
    assert rl.Pendulum().max_steps == pendulum.spec.max_episode_steps
    box = pendulum.action_space
    assert rl.Pendulum().actions == rl.Box(box.low.item(), box.high.item(), box.shape)
