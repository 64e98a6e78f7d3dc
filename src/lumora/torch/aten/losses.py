"""The losses for which PyTorch has no decomposition, or a wrong one, and their gradients."""

from functools import partial
from itertools import accumulate
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.indexing import forbid_negative
from lumora.torch.aten.table import AtenOp, translates
from lumora.train import vjp

_REDUCTIONS = (lambda x: x, lm.mean, lm.sum)  # In the order in which PyTorch numbers them.


def _rows(x: Tensor) -> Tensor:
    return lm.reshape(x, (1,) * (2 - x.ndim) + x.shape)


def _hinge(x: Tensor) -> Tensor:
    return lm.where(x > 0, x, 0)


def _gradient(op: AtenOp, loss: Any, gradient: Tensor, x: Tensor) -> Tensor:
    value, pull_back = vjp(loss, op.operand(x))
    return pull_back(lm.reshape(op.operand(gradient), value.shape))[0]


@translates("multi_margin_loss_backward")
def multi_margin_backward(
    op: AtenOp,
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    target = lm.reshape(target, (target.size, 1))

    def loss(x: Tensor) -> Tensor:
        x = _rows(x)
        terms = _hinge(margin - lm.take_along_axis(x, target, axis=1) + x) ** int(p)
        terms = terms if weight is None else terms * lm.reshape(weight, -1)[target]
        terms = lm.where(lm.arange(x.shape[1]) == target, 0, terms)
        return _REDUCTIONS[reduction](lm.mean(terms, axis=1))

    return _gradient(op, loss, gradient, x)


def _multilabel_margin(target: Tensor, reduction: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and which classes are labels. A row's labels end at its first negative one."""
    x, target = _rows(x), _rows(target)
    is_listed = lm.cumulative_min(target, axis=1) >= 0
    labels = lm.where(is_listed, target, 0)
    is_label = lm.any(is_listed[..., None] & (labels[..., None] == lm.arange(x.shape[1])), axis=1)
    terms = _hinge(1 - lm.take_along_axis(x, labels, axis=1)[..., None] + x[:, None])
    terms = lm.where(is_listed[..., None] & ~is_label[:, None], terms, 0)
    return _REDUCTIONS[reduction](lm.sum(terms, axis=(1, 2)) / x.shape[1]), is_label


@translates("multilabel_margin_loss_forward")
def multilabel_margin(op: AtenOp, x: Tensor, target: Tensor, reduction: int) -> list[Tensor]:
    """PyTorch's decomposition counts each place after a row's last label as the class 0."""
    loss, is_label = _multilabel_margin(target, reduction, op.operand(x))
    return [lm.reshape(loss, op.shape), lm.reshape(is_label, target.shape)]


@translates("multilabel_margin_loss_backward", shape_only="is_target")
def multilabel_margin_backward(
    op: AtenOp, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Any
) -> Tensor:
    return _gradient(op, lambda x: _multilabel_margin(target, reduction, x)[0], gradient, x)


def _ctc_states(targets: Tensor, lengths: list[int], blank: int) -> Tensor:
    """Each row's labels with a blank around each, padded with blanks to the longest row."""
    position, ends = lm.arange(2 * max(lengths) + 1), 2 * lm.asarray(lengths)[:, None]
    if targets.size == 0:
        return lm.full((len(lengths), position.size), blank)
    row_sizes = lengths if targets.ndim == 1 else [targets.shape[1]] * len(lengths)
    starts = lm.asarray([0, *accumulate(row_sizes)][:-1])[:, None]
    is_label = (position % 2 == 1) & (position < ends)
    labels = lm.reshape(targets, -1)[lm.where(is_label, starts + position // 2, 0)]
    return lm.where(is_label, lm.astype(labels, lm.int64), blank)


def _ctc_paths(
    log_probs: Tensor, states: Tensor, frames: list[int], lengths: list[int], reverse: bool
) -> Tensor:
    """The log-probability of all paths to each `[time, row, state]`, or else from it to the end."""
    position, count = lm.arange(states.shape[1]), states.shape[1]
    frame_counts, last = lm.asarray(frames)[:, None], 2 * lm.asarray(lengths)[:, None]
    first_frame, first_state = (frame_counts - 1, last - 1) if reverse else (0, 0)
    is_first = (position == first_state) | (position == first_state + 1)

    def moved(x: Tensor, by: int, fill: Any) -> Tensor:
        padded = lm.pad(x, [(0, 0), (0, by) if reverse else (by, 0)], constant_values=fill)
        return padded[:, by:] if reverse else padded[:, :count]

    can_skip = moved(states, 2, -1) != states

    def step(before: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        time, frame = row
        skipped = lm.where(can_skip, moved(before, 2, -lm.inf), -lm.inf)
        total = lm.logaddexp(lm.logaddexp(before, moved(before, 1, -lm.inf)), skipped)
        total = lm.where(time == first_frame, lm.where(is_first, 0, -lm.inf), total)
        total += lm.take_along_axis(frame, forbid_negative(states, frame.shape[1]), axis=1)
        total = lm.where((time < frame_counts) & (position <= last), total, -lm.inf)
        return total, total

    start = lm.full(states.shape, -lm.inf, dtype=log_probs.dtype)
    return lm.scan(step, start, (lm.arange(log_probs.shape[0]), log_probs), reverse=reverse)[1]


@translates("_ctc_loss")
def ctc(
    op: AtenOp, x: Any, targets: Any, frames: Any, lengths: Any, blank: int = 0, _: bool = False
) -> list[Tensor]:
    """Each row's loss, and the forward variables. A path ends at the last label, or after it."""
    alpha = _ctc_paths(x, _ctc_states(targets, lengths, blank), frames, lengths, reverse=False)
    frame_counts, last = lm.asarray(frames), 2 * lm.asarray(lengths)
    ends = alpha[lm.relu(frame_counts - 1), lm.arange(len(frames))]
    ends = lm.where(lm.arange(ends.shape[1]) >= last[:, None] - 1, ends, -lm.inf)
    loss = lm.where((frame_counts == 0) & (last == 0), 0, -lm.logsumexp(ends, axis=1))
    return [loss, lm.moveaxis(alpha, 0, 1)]


@translates("_ctc_loss_backward")
def ctc_backward(op: AtenOp, gradient: Tensor, x: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    """As in PyTorch, it is the gradient with respect to the logits behind the log-probabilities."""
    frames, lengths, loss, alpha, blank, zero_infinity = (*rest, False)[:6]
    states = _ctc_states(targets, lengths, blank)
    paths = lm.moveaxis(alpha, 0, 1) + _ctc_paths(x, states, frames, lengths, reverse=True)
    at = slice(None), lm.arange(len(frames))[:, None], states
    occupancy = lm.zeros_like(x).at[at].add(lm.exp(paths + loss[:, None] - x[at]))
    is_impossible = (loss == lm.inf)[:, None]
    result = lm.where(is_impossible, lm.nan, lm.exp(x) - occupancy) * gradient[:, None]
    is_used = (lm.arange(x.shape[0])[:, None] < lm.asarray(frames))[..., None]
    return lm.where(is_used & ~(is_impossible & zero_infinity), result, 0)


def _linear_cross_entropy(
    op: AtenOp, target: Tensor, weight: Any, ignored: int, reduction: str, *linear: Tensor
) -> Tensor:
    x, matrix, *bias = linear
    log_probs = lm.log_softmax(sum(bias, x @ matrix.mT), axis=-1)
    weight = lm.ones(matrix.shape[0], dtype=x.dtype) if weight is None else op.operand(weight)
    if target.ndim == 2:  # It holds probabilities.
        losses = -lm.sum(log_probs * op.operand(target) * weight, axis=-1)
        scales = lm.ones_like(losses)
    else:
        labels = forbid_negative(lm.where(target == ignored, 0, target), matrix.shape[0])
        scales = lm.where(target == ignored, 0, weight[labels])
        chosen = lm.take_along_axis(log_probs, labels[:, None], axis=1)[:, 0]
        losses = lm.where(target == ignored, 0, -chosen * scales)
    if reduction == "none":
        return losses
    return lm.sum(losses) / lm.sum(scales) if reduction == "mean" else lm.sum(losses)


@translates("torch_nn._linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    op: AtenOp, x: Any, matrix: Any, target: Any, bias: Any, weight: Any, *settings: Any
) -> list[Tensor]:
    """The loss, and those of its three gradients that the last settings ask for."""
    reduction, ignored = settings[:2]
    linear = [op.operand(y) for y in (x, matrix, bias) if y is not None]
    loss = partial(_linear_cross_entropy, op, target, weight, ignored, reduction)
    value, pull_back = vjp(loss, *linear)
    gradients = [*pull_back(lm.ones_like(value)), None]
    unwanted = [lm.zeros((0,) * rank) for rank in (2, 2, 1)]
    choices = zip(settings[-3:], gradients, unwanted, strict=False)
    return [value, *(y if is_wanted else empty for is_wanted, y, empty in choices)]


@translates("torch_nn._linear_cross_entropy_batch_chunked_no_reduction")
def unreduced_linear_cross_entropy(
    op: AtenOp, x: Any, matrix: Any, target: Any, bias: Any, weight: Any, ignored: int, *_: Any
) -> Tensor:
    linear = [op.operand(y) for y in (x, matrix, bias) if y is not None]
    return _linear_cross_entropy(op, target, weight, ignored, "none", *linear)
