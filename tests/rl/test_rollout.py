"""Automatic resets, totals, keys, and the mistakes that an environment's author can make."""

from types import SimpleNamespace

import numpy as np
import pytest

import lumora as lm
from lumora import rl

KEY = lm.random.key(0)


def counter(**changes):
    """Adds its actions up, and terminates at 5."""

    def step(state, action, key):
        total = state["total"] + action
        return {"total": total}, action * 0.5, total >= 5

    members = {
        "actions": rl.Discrete(3),
        "max_steps": 3,
        "reset": lambda key: {"total": 0},
        "step": step,
        "observe": lambda state: state["total"],
    }
    return SimpleNamespace(**members | changes)


def roll(environment, policy=lambda observation, key: 1, steps=2, instances=2, **options):
    episodes = rl.start(environment, KEY, instances)
    return rl.rollout(environment, policy, episodes, KEY, steps, **options)


def test_ends_are_kept_apart_with_their_last_observations():
    actions = np.array([[1, 2], [1, 2], [1, 2], [2, 5], [0, 1]])
    episodes, found = roll(counter(), lambda observation, given: given, 5, noise=actions)
    expected = {
        "observation": [[0, 1, 2, 0, 2], [0, 2, 4, 0, 0]],
        "next_observation": [[1, 2, 3, 2, 2], [2, 4, 6, 5, 1]],
        "terminated": [[0, 0, 0, 0, 0], [0, 0, 1, 1, 0]],
        "truncated": [[0, 0, 1, 0, 0], [0, 0, 1, 0, 0]],
        "episode_return": [[0.5, 1, 1.5, 1, 1], [1, 2, 3, 2.5, 0.5]],
        "episode_length": [[1, 2, 3, 1, 2], [1, 2, 3, 1, 1]],
    }
    assert {name: getattr(found, name).T.tolist() for name in expected} == expected

    _, later = rl.rollout(counter(), lambda observation, key: 1, episodes, KEY, 1)
    assert later.episode_return.tolist() == [[1.5, 1]]
    assert later.truncated.tolist() == [[True, False]]


def test_without_a_limit_nothing_is_truncated():
    _, found = roll(counter(max_steps=None), steps=6)
    assert not lm.any(found.truncated)
    assert found.episode_length[:, 0].tolist() == [1, 2, 3, 4, 5, 1]


def test_every_draw_has_its_own_key():
    environment = counter(
        reset=lm.random.uniform,
        step=lambda state, action, key: (state, lm.random.uniform(key), True),
        observe=lambda state: state,
    )
    _, found = roll(environment, lambda _, key: (0, lm.random.uniform(key)), 4, 3, has_aux=True)
    assert np.unique([found.observation, found.reward, found.aux]).size == 3 * 4 * 3


def giving(*returned):
    return counter(step=lambda state, action, key: returned)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: roll(rl.CartPole), "not its class"),
        (lambda: roll("CartPole-v1"), "a str, has no `actions`"),
        (lambda: roll(counter(actions=3)), "rl.Discrete or rl.Box"),
        (lambda: roll(counter(max_steps=0)), "max_steps must be a positive integer"),
        (lambda: roll(counter(), steps=0), "steps must be a positive integer"),
        (lambda: roll(counter(), instances=1.5), "instances must be a positive integer"),
        (lambda: roll(counter(), noise=np.zeros((3, 2))), r"does not begin with \(2, 2\)"),
        (lambda: roll(counter(), lambda *_: 0.5), r"float32\[\] is not an action of Discrete"),
        (lambda: roll(rl.Pendulum(), lambda *_: 0.5), "is not an action of Box"),
        (lambda: roll(counter(), has_aux=True), "with has_aux a pair"),
        (lambda: roll(giving({"total": 0}, 1)), r"\(state, reward, terminated\)"),
        (lambda: roll(giving({"total": 0.5}, 1, True)), "turns the state .*int64.* into .*float32"),
        (lambda: roll(giving({"total": 0}, lm.ones(2), True)), "one reward"),
        (lambda: roll(giving({"total": 0}, 1, 0)), "one bool"),
        (lambda: rl.rollout(counter(), None, {}, KEY, 1), "episodes from rl.start"),
        (lambda: rl.Discrete(0), "positive integer"),
        (lambda: rl.Box(1, -1, (2,)), "leave no action"),
        (lambda: rl.Box([0, 0, 0], 1, (2,)), "do not broadcast"),
        (lambda: rl.Box(0, 1, 2), "must be a tuple"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()
