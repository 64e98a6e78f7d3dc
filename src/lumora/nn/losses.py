"""Losses, as in `torch.nn.functional`. Half precision gives float32."""

from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.nn.layers.base import upcast


def cross_entropy(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> lm.Tensor:
    """The classes are along `axis`. Targets are class indices, or probabilities like the logits.

    The mean is over the targets that are not ignored, and is 0 if there are none.
    """
    if isinstance(label_smoothing, int | float) and not 0 <= label_smoothing <= 1:
        message = f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}"
        raise lm.LumoraError(message)
    log_probs, targets = lm.log_softmax(upcast(logits), axis=axis), lm.asarray(targets)
    if lm.isdtype(targets.dtype, "real floating"):
        name = "cross_entropy with float targets (class indices must be integers)"
        _check_shapes(name, log_probs.shape, targets)
        losses, is_counted = -lm.sum(log_probs * targets.astype(log_probs.dtype), axis=axis), None
    else:
        losses, is_counted = _nll(lm.moveaxis(log_probs, axis, -1), targets, ignore_index)
    if isinstance(label_smoothing, lm.Tensor) or label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * lm.mean(log_probs, axis=axis)
    if is_counted is None:
        return _reduce("cross_entropy", losses, reduction)
    losses = lm.where(is_counted, losses, 0)
    if reduction == "mean":
        return lm.sum(losses) / lm.maximum(lm.sum(is_counted.astype(losses.dtype)), 1)
    return _reduce("cross_entropy", losses, reduction)


def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, *, pos_weight: Any = None, reduction: str = "mean"
) -> lm.Tensor:
    """Targets are probabilities. `pos_weight` scales the positive term, and broadcasts."""
    name, logits = "binary_cross_entropy_with_logits", upcast(logits)
    targets = lm.asarray(targets).astype(logits.dtype)
    _check_shapes(name, logits.shape, targets)
    positive = targets
    if pos_weight is not None:
        positive = targets * lm.asarray(pos_weight, dtype=logits.dtype)
    losses = positive * lm.softplus(-logits) + (1 - targets) * lm.softplus(logits)
    return _reduce(name, losses, reduction)


def mse_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> lm.Tensor:
    """Squared differences. The shapes must be equal: broadcasting here is nearly always a bug."""
    predictions, targets = upcast(predictions), lm.asarray(targets)
    _check_shapes("mse_loss", predictions.shape, targets)
    losses = lm.square(predictions - targets.astype(predictions.dtype))
    return _reduce("mse_loss", losses, reduction)


def _nll(log_probs: lm.Tensor, targets: lm.Tensor, ignored: int) -> tuple[lm.Tensor, lm.Tensor]:
    """Each target's negative log-likelihood, and whether it counts towards the loss."""
    shape, classes = log_probs.shape[:-1], log_probs.shape[-1]
    message = f"cross_entropy: targets cannot be {targets.dtype}"
    primitives.check(lm.isdtype(targets.dtype, "integral"), message, DTypeError)
    _check_shapes("cross_entropy", shape, targets)
    targets = targets.astype(lm.int64)
    is_counted = targets != ignored
    # A negative target must be an error, not a class counted from the end.
    indices = lm.where(is_counted, lm.where(targets < 0, targets - classes, targets), 0)
    # The gather only checks the range. Selecting from the logits gives a gradient that fuses,
    # whereas the gradient of gathering from them is a scatter as large as they are.
    class_ids = lm.arange(classes).astype(lm.int32)
    is_target = class_ids == lm.take(class_ids, indices, axis=0)[..., None]
    return -lm.sum(lm.where(is_target, log_probs, 0), axis=-1), is_counted


def _check_shapes(name: str, shape: tuple[Any, ...], targets: lm.Tensor) -> None:
    message = f"{name}: needs targets of the shape {shape}, not {targets.shape}"
    primitives.check(shape == targets.shape, message)


def _reduce(name: str, losses: lm.Tensor, reduction: str) -> lm.Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise lm.LumoraError(f"{name}: reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    return lm.mean(losses) if reduction == "mean" else lm.sum(losses)
