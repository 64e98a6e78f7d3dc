"""Normalisations.

ONNX defines most of them as functions, but computes the variance there as a difference of squares,
which cancels badly. So each has a translator.
"""

from typing import Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import dtype_from_code
from lumora.onnx.table import along_axis, normalise_axis, operator
from lumora.onnx.values import Ints

StashType: TypeAlias = Literal[1, 10, 11, 16]  # ONNX's codes of the float types.


def _stashed(x: Tensor, stash_type: StashType) -> Tensor:
    """`x` in at least the precision of `stash_type`. It is already float32 or wider."""
    return x.astype(lm.float64) if dtype_from_code(stash_type) == lm.float64 else x


def axes_from(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(normalise_axis(axis, x.ndim), x.ndim))


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: StashType,
    outputs: int,
) -> tuple[Tensor, ...]:
    x, axes = _stashed(x, stash_type), axes_from(x, axis)
    y = lm.layer_norm(x, scale, bias, axis=axes, eps=epsilon)
    if outputs == 1:
        return (y,)
    mean, variance = lm.mean(x, axis=axes, keepdims=True), lm.var(x, axis=axes, keepdims=True)
    dtype = dtype_from_code(stash_type)
    return y, mean.astype(dtype), lm.rsqrt(variance + epsilon).astype(dtype)


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: StashType
) -> Tensor:
    return lm.rms_norm(_stashed(x, stash_type), scale, axis=axes_from(x, axis), eps=epsilon)


@operator("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: StashType,
) -> Tensor:
    return lm.group_norm(_stashed(x, stash_type), num_groups, scale, bias, eps=epsilon)


@operator("GroupNormalization")
def group_norm_18(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    """Before opset 21, the scale and the bias are per group rather than per channel."""
    scale, bias = (lm.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return lm.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    scale, bias = along_axis(scale, 1, x.ndim), along_axis(bias, 1, x.ndim)
    return lm.layer_norm(x, scale, bias, axis=tuple(range(2, x.ndim)), eps=epsilon)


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
    shape = x.shape
    x = x[:, None] if x.ndim == 1 else x  # A vector is a batch with one channel.
    if not training_mode:
        return (lm.batch_norm(x, mean, variance, scale, bias, eps=epsilon).reshape(shape),)
    axes = (0, *range(2, x.ndim))
    statistics = lm.mean(x, axis=axes), lm.var(x, axis=axes)
    pairs = zip((mean, variance), statistics, strict=True)
    running = [old * momentum + new * (1 - momentum) for old, new in pairs]
    return lm.batch_norm(x, *statistics, scale, bias, eps=epsilon).reshape(shape), *running


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Ints, epsilon: float = 1e-9) -> Tensor:
    reduced = tuple(axes) or None
    deviation = lm.sqrt(lm.var(x, axis=reduced, keepdims=True))
    return (x - lm.mean(x, axis=reduced, keepdims=True)) / (deviation + epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    total = lm.sum(lm.abs(x) if p == 1 else x * x, axis=axis, keepdims=True)
    norm = total if p == 1 else lm.sqrt(total)
    return lm.where(norm == 0, 0, x / norm)


@operator("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    total = lm.sum(lm.sliding_window(lm.pad(x * x, widths), size, 1), axis=-1)
    return x / (bias + alpha / size * total) ** beta
