"""Normalisations. ONNX's own bodies take a variance as a difference of squares, which cancels."""

from typing import Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import from_code
from lumora.onnx.table import along, axis_of, operator
from lumora.onnx.values import Ints

Stash: TypeAlias = Literal[1, 10, 11, 16]  # The codes of the float types.


def _stashed(x: Tensor, stash_type: Stash) -> Tensor:
    """`x` in at least the precision that is asked for."""
    return x.astype(lm.float64) if from_code(stash_type) == lm.float64 else x


def _trailing(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(axis_of(axis, x.ndim), x.ndim))


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Stash,
    outputs: int,
) -> tuple[Tensor, ...]:
    x, axes = _stashed(x, stash_type), _trailing(x, axis)
    y = lm.layer_norm(x, scale, bias, axis=axes, eps=epsilon)
    if outputs == 1:
        return (y,)
    mean, variance = lm.mean(x, axis=axes, keepdims=True), lm.var(x, axis=axes, keepdims=True)
    dtype = from_code(stash_type)
    return y, mean.astype(dtype), lm.rsqrt(variance + epsilon).astype(dtype)


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: Stash) -> Tensor:
    return lm.rms_norm(_stashed(x, stash_type), scale, axis=_trailing(x, axis), eps=epsilon)


@operator("GroupNormalization", since=21)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: Stash
) -> Tensor:
    return lm.group_norm(_stashed(x, stash_type), num_groups, scale, bias, eps=epsilon)


@operator("GroupNormalization")
def group_norm_18(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    """Here each group, and not each channel, has a scale and a bias."""
    scale, bias = (lm.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return lm.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    normal = lm.layer_norm(x, axis=tuple(range(2, x.ndim)), eps=epsilon)
    return normal * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    shape, x = x.shape, x[:, None] if x.ndim == 1 else x
    if not training_mode:
        return (lm.batch_norm(x, mean, variance, scale, bias, eps=epsilon).reshape(shape),)
    axes = (0, *range(2, x.ndim))
    now = lm.mean(x, axis=axes), lm.var(x, axis=axes)
    pairs = zip((mean, variance), now, strict=True)
    running = [old * momentum + new * (1 - momentum) for old, new in pairs]
    return lm.batch_norm(x, *now, scale, bias, eps=epsilon).reshape(shape), *running


@operator("MeanVarianceNormalization")
def standardise(x: Tensor, *, axes: Ints, epsilon: float = 1e-9) -> Tensor:
    over = tuple(axes) or None
    deviation = lm.sqrt(lm.var(x, axis=over, keepdims=True))
    return (x - lm.mean(x, axis=over, keepdims=True)) / (deviation + epsilon)


@operator("LpNormalization")
def unit_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    total = lm.sum(lm.abs(x) if p == 1 else x * x, axis=axis, keepdims=True)
    norm = total if p == 1 else lm.sqrt(total)
    return lm.where(norm == 0, 0, x / norm)


@operator("LRN")
def local_response(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    total = lm.sum(lm.sliding_window(lm.pad(x * x, widths), size, 1), axis=-1)
    return x / (bias + alpha / size * total) ** beta
