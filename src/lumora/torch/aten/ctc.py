"""Connectionist temporal classification, by the forward and backward recurrences in logarithms.

A sequence's states are its labels with a blank before, between and after them. At each frame a path
stays in its state, moves to the next, or skips a blank that lies between two different labels.
`frames` and `lengths` say how much of `log_probs` and of `labels` each sequence has.
"""

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.indexing import forbid_negative
from lumora.torch.aten.table import AtenOp, translates


class _Lattice:
    """The states of a batch. Each attribute is `[batch, states]`, after any axis of time."""

    def __init__(self, log_probs: Tensor, labels: Tensor, lengths: Tensor, blank: int) -> None:
        self.states, last = lm.arange(2 * labels.shape[1] + 1), 2 * lengths[:, None]
        doubled = lm.take(lm.pad(labels, ((0, 0), (0, 1))), self.states // 2, axis=1)
        is_label = (self.states % 2 == 1) & (self.states < last)
        self.classes = lm.where(is_label, forbid_negative(doubled, log_probs.shape[2]), blank)
        self.emitted = log_probs[:, lm.arange(labels.shape[0])[:, None], self.classes]
        self.is_final = (self.states == last) | (self.states == last - 1)

    def neighbour(self, x: Tensor, offset: int) -> tuple[Tensor, Tensor]:
        """`x` at `state + offset` for each state, and whether that state exists."""
        wanted = self.states + offset
        nearest = lm.clip(wanted, 0, lm.asarray(self.states.shape[0] - 1))
        return lm.take(x, nearest, axis=1), nearest == wanted

    def advance(self, x: Tensor, direction: int) -> Tensor:
        """Sums `x` over each state's predecessors if `direction` is -1, or successors if 1."""
        near, has_near = self.neighbour(x, direction)
        far, has_far = self.neighbour(x, 2 * direction)
        can_skip = has_far & (self.neighbour(self.classes, 2 * direction)[0] != self.classes)
        near, far = lm.where(has_near, near, -lm.inf), lm.where(can_skip, far, -lm.inf)
        largest = lm.maximum(x, lm.maximum(near, far))
        shift = lm.where(largest == -lm.inf, 0, largest)
        return shift + lm.log(lm.exp(x - shift) + lm.exp(near - shift) + lm.exp(far - shift))


@translates("lumora.ctc_loss")
def ctc_loss(
    op: AtenOp, log_probs: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, *settings: int
) -> list[Tensor]:
    """The losses, and `alpha`: the probability of the paths that are in a state after a frame."""
    lattice = _Lattice(log_probs, labels, lengths, blank=settings[0])

    def step(alpha: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        time, emitted = frame
        alpha = lm.where(time < frames[:, None], lattice.advance(alpha, -1) + emitted, alpha)
        return alpha, alpha

    start = lm.where(lattice.states == 0, lm.zeros(lattice.classes.shape, op.dtype), -lm.inf)
    last, alpha = lm.scan(step, start, (lm.arange(log_probs.shape[0]), lattice.emitted))
    return [-lm.logsumexp(lm.where(lattice.is_final, last, -lm.inf), axis=1), alpha]


@translates("lumora.ctc_loss_gradient")
def ctc_loss_gradient(
    op: AtenOp,
    log_probs: Tensor,
    labels: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    losses: Tensor,
    alpha: Tensor,
) -> Tensor:
    """As in PyTorch, the gradient is for the logits, as if `log_probs` came from `log_softmax`.

    `beta` is the probability of the later frames, from a state. With `alpha` it gives the share of
    all paths that pass through the state.
    """
    lattice, times = _Lattice(log_probs, labels, lengths, blank), lm.arange(log_probs.shape[0])
    end = lm.where(lattice.is_final, lm.zeros(lattice.classes.shape, op.dtype), -lm.inf)

    def step(later: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        time, emitted = frame
        beta = lm.where(time < frames[:, None] - 1, lattice.advance(later, 1), end)
        return beta + emitted, beta

    _, beta = lm.scan(step, end, (times, lattice.emitted), reverse=True)
    indices = times[:, None, None], lm.arange(labels.shape[0])[:, None], lattice.classes
    shares = lm.zeros_like(log_probs).at[indices].add(lm.exp(alpha + beta + losses[:, None]))
    is_undefined = (log_probs == -lm.inf) | ~lm.isfinite(losses[:, None])
    return lm.where(is_undefined, lm.nan, lm.exp(log_probs) - shares)
