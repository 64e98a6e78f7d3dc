"""Generalised advantage estimation (GAE)."""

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
