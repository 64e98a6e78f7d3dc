"""Generalised advantage estimation."""

import lumora as lm
from lumora.graph.primitives import check
from lumora.rl.rollouts import Transitions


def advantages(
    transitions: Transitions,
    values: lm.Tensor,
    next_values: lm.Tensor,
    *,
    discount: float = 0.99,
    gae_lambda: float = 0.95,
) -> lm.Tensor:
    """Each step's advantage, from the values of its `observation` and `next_observation`.

    A terminated episode has no future, whereas a truncated one is worth the value of its last
    observation. Nothing passes from one episode into the one before.
    """
    shapes = [x.shape for x in (transitions.reward, values, next_values)]
    check(len(set(shapes)) == 1, f"advantages: rewards and values differ in shape: {shapes}")
    future = lm.where(transitions.terminated, 0, next_values)
    errors = transitions.reward + discount * future - values

    def earlier(later: lm.Tensor, row: tuple[lm.Tensor, lm.Tensor]) -> tuple[lm.Tensor, lm.Tensor]:
        error, done = row
        advantage = error + discount * gae_lambda * lm.where(done, 0, later)
        return advantage, advantage

    beyond = lm.zeros(errors.shape[1:], dtype=errors.dtype)
    return lm.scan(earlier, beyond, (errors, transitions.done), reverse=True)[1]
