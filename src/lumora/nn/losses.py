"""Losses, as in `torch.nn.functional`. Half precision gives float32."""

from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.nn.layers.base import widened


def cross_entropy(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> lm.Tensor:
    """The classes lie along `axis`. Targets are class numbers, or probabilities like the logits.

    The mean is over the targets that are not ignored, and is 0 if there are none.
    """
    if isinstance(label_smoothing, int | float) and not 0 <= label_smoothing <= 1:
        message = f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}"
        raise lm.LumoraError(message)
    logs, targets = lm.log_softmax(widened(logits), axis=axis), lm.asarray(targets)
    if lm.isdtype(targets.dtype, "real floating"):
        _check_shapes("cross_entropy", logs, targets)
        losses, counts = -lm.sum(logs * targets.astype(logs.dtype), axis=axis), None
    else:
        losses, counts = _picked(lm.moveaxis(logs, axis, -1), targets, ignore_index)
    if isinstance(label_smoothing, lm.Tensor) or label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * lm.mean(logs, axis=axis)
    if counts is None:
        return _reduced("cross_entropy", losses, reduction)
    losses = lm.where(counts, losses, 0)
    if reduction == "mean":
        return lm.sum(losses) / lm.maximum(lm.sum(counts.astype(losses.dtype)), 1)
    return _reduced("cross_entropy", losses, reduction)


def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, *, pos_weight: Any = None, reduction: str = "mean"
) -> lm.Tensor:
    """Targets are probabilities. `pos_weight` scales the positive term, and broadcasts."""
    name, logits = "binary_cross_entropy_with_logits", widened(logits)
    targets = lm.asarray(targets).astype(logits.dtype)
    _check_shapes(name, logits, targets)
    positive = (
        targets if pos_weight is None else targets * lm.asarray(pos_weight, dtype=logits.dtype)
    )
    losses = positive * lm.softplus(-logits) + (1 - targets) * lm.softplus(logits)
    return _reduced(name, losses, reduction)


def mse_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> lm.Tensor:
    """Squared differences. The shapes must be equal: broadcasting here is nearly always a slip."""
    predictions, targets = widened(predictions), lm.asarray(targets)
    _check_shapes("mse_loss", predictions, targets)
    losses = lm.square(predictions - targets.astype(predictions.dtype))
    return _reduced("mse_loss", losses, reduction)


def _picked(logs: lm.Tensor, targets: lm.Tensor, ignored: int) -> tuple[lm.Tensor, lm.Tensor]:
    """Each target's loss, and whether it counts."""
    message = f"cross_entropy: targets cannot be {targets.dtype}"
    primitives.check(lm.isdtype(targets.dtype, "integral"), message, DTypeError)
    message = f"cross_entropy: needs targets of the shape {logs.shape[:-1]}, not {targets.shape}"
    primitives.check(targets.shape == logs.shape[:-1], message)
    targets = targets.astype(lm.int64)
    counts, classes = targets != ignored, logs.shape[-1]
    # A negative target must be an error, not a class counted from the end.
    wanted = lm.where(counts, lm.where(targets < 0, targets - classes, targets), 0)
    # Only the class numbers are indexed, to check the range. Selecting from the logits instead
    # gives a gradient that fuses, where a gather's is a scatter as large as they are.
    numbers = lm.arange(classes).astype(lm.int32)
    is_target = numbers == lm.take(numbers, wanted, axis=0)[..., None]
    return -lm.sum(lm.where(is_target, logs, 0), axis=-1), counts


def _check_shapes(name: str, x: lm.Tensor, targets: lm.Tensor) -> None:
    message = f"{name}: needs targets of the shape {x.shape}, not {targets.shape}"
    primitives.check(x.shape == targets.shape, message)


def _reduced(name: str, losses: lm.Tensor, reduction: str) -> lm.Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise lm.LumoraError(f"{name}: reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    return lm.mean(losses) if reduction == "mean" else lm.sum(losses)
