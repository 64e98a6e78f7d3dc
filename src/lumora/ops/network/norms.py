"""Normalisations. Each is computed in float32 or float64, and gives the type of its input."""

from lumora import ops
from lumora.graph.primitives import broadcasts_to, check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import Axes, as_axes, as_int
from lumora.ops.lifting import floating
from lumora.ops.promotion import Operand, as_type


@floating
def layer_norm(
    x: Tensor, weight: Operand = None, bias: Operand = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    """Zero mean and unit variance over `axis`, whose shape `weight` and `bias` have."""
    axes = as_axes("layer_norm", axis, x.ndim)
    return _affine("layer_norm", _standardised(x, axes, eps), axes, weight, bias)


@floating
def rms_norm(x: Tensor, weight: Operand = None, *, axis: Axes = -1, eps: float = 1e-6) -> Tensor:
    """A mean square of one over `axis`, whose shape `weight` has."""
    axes = as_axes("rms_norm", axis, x.ndim)
    return _affine("rms_norm", _scaled(x, axes, eps), axes, weight, None)


@floating
def group_norm(
    x: Tensor, groups: int, weight: Operand = None, bias: Operand = None, *, eps: float = 1e-5
) -> Tensor:
    """Zero mean and unit variance over each group of channels of `[batch, channels, *space]`."""
    groups = as_int("group_norm's groups", groups)
    fits = x.ndim > 1 and groups > 0 and x.shape[1] % groups == 0
    check(fits, f"group_norm: cannot split the channels of {x.shape} into {groups} groups")
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    normal = _standardised(grouped, tuple(range(2, grouped.ndim)), eps)
    return _affine("group_norm", normal.reshape(x.shape), (1,), weight, bias)


@floating
def batch_norm(
    x: Tensor,
    mean: Operand,
    variance: Operand,
    weight: Operand = None,
    bias: Operand = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of `[batch, channels, *space]` by the statistics given."""
    check(x.ndim > 1, f"batch_norm: needs [batch, channels, *space], not the shape {x.shape}")
    mean, variance = (_parameter("batch_norm", value, x, (1,)) for value in (mean, variance))
    return _affine("batch_norm", (x - mean) * ops.rsqrt(variance + eps), (1,), weight, bias)


def _scaled(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    return x * ops.rsqrt(ops.mean(x * x, axis=axes, keepdims=True) + eps)


def _standardised(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    return _scaled(x - ops.mean(x, axis=axes, keepdims=True), axes, eps)


def _affine(name: str, x: Tensor, axes: tuple[int, ...], weight: Operand, bias: Operand) -> Tensor:
    x = x if weight is None else x * _parameter(name, weight, x, axes)
    return x if bias is None else x + _parameter(name, bias, x, axes)


def _parameter(name: str, given: Operand, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`given` laid along `axes` of `x`. With another rank than theirs, it broadcasts as usual."""
    value = as_type(name, given, x.dtype)
    shape = value.shape
    if value.ndim == len(axes):
        sizes = iter(shape)
        value = value.reshape([next(sizes) if axis in axes else 1 for axis in range(x.ndim)])
    fits = broadcasts_to(value.shape, x.shape)
    check(fits, f"{name}: a parameter of shape {shape} does not fit axes {axes} of {x.shape}")
    return value
