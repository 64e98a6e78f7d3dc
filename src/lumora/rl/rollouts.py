"""Rollouts: a vectorised environment under a policy, as one scan, and their advantages (GAE)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import trees
from lumora.graph.primitives import check
from lumora.rl.environment import Discrete, Environment, check_count, check_environment
from lumora.train import map_tree


class Episodes(NamedTuple):
    """Each instance's episode in progress: its state, and its return and length so far."""

    state: Any
    episode_return: lm.Tensor
    episode_length: lm.Tensor


class Transitions(NamedTuple):
    """What happened, as `[steps, instances, ...]`.

    Where an episode ends, `next_observation` is its last observation and the totals are final.
    The first observation of the new episode is the following step's `observation`.
    """

    observation: Any
    action: lm.Tensor
    reward: lm.Tensor
    next_observation: Any
    terminated: lm.Tensor
    truncated: lm.Tensor
    episode_return: lm.Tensor
    episode_length: lm.Tensor
    aux: Any

    @property
    def done(self) -> lm.Tensor:
        return self.terminated | self.truncated


def start(environment: Environment, key: lm.Tensor, instances: int) -> Episodes:
    """A new episode for each of `instances`."""
    check_environment("start", environment)
    check_count("start: instances", instances)
    states = lm.vmap(environment.reset)(lm.random.split(key, instances))
    return Episodes(states, lm.zeros(instances), lm.zeros(instances, dtype=lm.int32))


def rollout(
    environment: Environment,
    policy: Callable[[Any, Any], Any],
    episodes: Episodes,
    key: lm.Tensor,
    steps: int,
    *,
    noise: Any = None,
    has_aux: bool = False,
) -> tuple[Episodes, Transitions]:
    """Take `steps` steps in every instance. Returns the episodes in progress, and what happened.

    `policy(observation, key)` returns one instance's action, or with `has_aux` a pair of that and
    a tree to record. If there is `noise`, a tree of `[steps, instances, ...]`, the policy is given
    its part of that in place of a key.
    """
    check_environment("rollout", environment)
    check_count("rollout: steps", steps)
    check(isinstance(episodes, Episodes), "rollout: needs episodes from rl.start", DTypeError)
    grid = (steps, episodes.episode_length.shape[0])
    for shape in (lm.asarray(leaf).shape for leaf in trees.flatten(noise)[0]):
        check(shape[:2] == grid, f"rollout: noise of shape {shape} does not begin with {grid}")
    reset_key, policy_key, step_key = lm.random.split(key, 3)

    def step_instance(episode: Episodes, row: Any) -> tuple[Episodes, Transitions]:
        number, reset_state, randomness = row
        # A key that is derived here costs nothing if the policy or environment ignores it.
        randomness = lm.random.fold_in(policy_key, number) if noise is None else randomness
        observation = environment.observe(episode.state)
        action, aux = _check_action(environment, policy(observation, randomness), has_aux)
        key = lm.random.fold_in(step_key, number)
        state, reward, terminated = _checked_step(environment, episode.state, action, key)
        total, length = episode.episode_return + reward, episode.episode_length + 1
        limit = environment.max_steps
        truncated = lm.asarray(False) if limit is None else length >= limit
        following = environment.observe(state)
        step = Transitions(
            observation, action, reward, following, terminated, truncated, total, length, aux
        )
        restarted, continued = (reset_state, 0, 0), (state, total, length)
        return Episodes(*map_tree(partial(lm.where, step.done), restarted, continued)), step

    # Drawing every reset state at once is cheaper than a small draw in each iteration.
    starts = lm.vmap(lm.vmap(environment.reset))(lm.random.split(reset_key, grid))
    numbers = lm.arange(steps * grid[1]).reshape(grid)
    return lm.scan(lm.vmap(step_instance), episodes, (numbers, starts, noise))


def _check_action(environment: Environment, returned: Any, has_aux: bool) -> tuple[lm.Tensor, Any]:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    message = "rollout: the policy must give an action, or with has_aux a pair"
    check(is_pair == has_aux, message, DTypeError)
    action, aux = returned if has_aux else (returned, None)
    action, space = lm.asarray(action), environment.actions
    is_discrete = isinstance(space, Discrete)
    fits = action.shape == space.shape and (not is_discrete or action.dtype.kind in "biu")
    check(fits, f"rollout: the policy's {_describe(action)} is not an action of {space}")
    return action if is_discrete else action.astype(lm.float32), aux


def _checked_step(
    environment: Environment, state: Any, action: lm.Tensor, key: lm.Tensor
) -> tuple[Any, lm.Tensor, lm.Tensor]:
    name = f"rollout: {type(environment).__name__}.step"
    returned = environment.step(state, action, key)
    is_triple = isinstance(returned, tuple) and len(returned) == 3
    check(is_triple, f"{name} must give (state, reward, terminated)", DTypeError)
    before, after = (map_tree(_describe, tree) for tree in (state, returned[0]))
    check(before == after, f"{name} turns the state {before} into {after}")
    reward, terminated = lm.asarray(returned[1]), lm.asarray(returned[2])
    check(reward.shape == (), f"{name} must give one reward, not {_describe(reward)}")
    is_flag = (terminated.dtype, terminated.shape) == (lm.bool, ())
    check(is_flag, f"{name} must give one bool for terminated, not {_describe(terminated)}")
    return returned[0], reward.astype(lm.float32), terminated


def _describe(value: Any) -> str:
    tensor = lm.asarray(value)
    return f"{tensor.dtype}{list(tensor.shape)}"


def advantages(
    transitions: Transitions,
    values: lm.Tensor,
    next_values: lm.Tensor,
    *,
    discount: float = 0.99,
    gae_lambda: float = 0.95,
) -> lm.Tensor:
    """Each step's advantage, from the values of its `observation` and `next_observation`.

    A terminated episode has no future reward, whereas a truncated one bootstraps from the value of
    its last observation. No advantage crosses the boundary between two episodes.
    """
    shapes = [x.shape for x in (transitions.reward, values, next_values)]
    check(len(set(shapes)) == 1, f"advantages: rewards and values differ in shape: {shapes}")
    bootstrap = lm.where(transitions.terminated, 0, next_values)
    td_errors = transitions.reward + discount * bootstrap - values

    def step_back(later: lm.Tensor, row: tuple[lm.Tensor, ...]) -> tuple[lm.Tensor, lm.Tensor]:
        td_error, done = row
        advantage = td_error + discount * gae_lambda * lm.where(done, 0, later)
        return advantage, advantage

    after_end = lm.zeros(td_errors.shape[1:], dtype=td_errors.dtype)
    return lm.scan(step_back, after_end, (td_errors, transitions.done), reverse=True)[1]
