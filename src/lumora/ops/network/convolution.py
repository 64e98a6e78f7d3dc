"""Convolutions: windows of the input, one broadcast product with the weight, and a sum."""

import math
from collections.abc import Sequence

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import dtypes, greatest, require
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, count, high
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_int
from lumora.ops.lifting import as_call
from lumora.ops.network import windows
from lumora.ops.network.windows import Padding, Setting, WindowSpec, spatial, window_specs
from lumora.ops.products import sum_of_products
from lumora.ops.promotion import Operand, cast, common_type, compute_type, tensor
from lumora.ops.views import on_axis, slice_axis


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Setting = 1,
    padding: Padding = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate `[batch, channels, *space]` with `[outputs, channels // groups, *window]`."""
    x, weight, dtype = _operands("conv", x, weight, groups)
    if x.shape[1] != weight.shape[1] * groups:
        needed = f"{weight.shape[1] * groups} channels in {groups} group(s)"
        check(False, f"conv: the weight {weight.shape} needs {needed}, not the input {x.shape}")
    specs = window_specs("conv", x.shape[2:], weight.shape[2:], stride, padding, dilation)
    result = _correlate(windows.unfold("conv", x, specs), weight, groups, compute_type(dtype))
    settings = tuple((s.stride, s.dilation, s.before, s.after) for s in specs)
    if all(isinstance(n, int) for n in (*sum(settings, ()), *x.shape)) and x.size:
        result = as_call(("conv", settings, int(groups)), result, x, weight)
    return _biased("conv", result, bias, dtype)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Setting = 1,
    padding: Padding = 0,
    output_padding: Setting = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`, with a weight `[channels, outputs // groups, *window]`.

    `padding` is cut from the result, and `output_padding` is added at its end.
    """
    name = "conv_transpose"
    x, weight, dtype = _operands(name, x, weight, groups)
    if x.shape[1] != weight.shape[0]:
        needed = f"{weight.shape[0]} channels"
        check(False, f"{name}: the weight {weight.shape} needs {needed}, not the input {x.shape}")
    check(not isinstance(padding, str), f"{name}: needs widths as padding, not {padding!r}")
    space = x.shape[2:]
    specs = window_specs(name, space, weight.shape[2:], stride, 0, dilation)
    pairs = windows.padding_pairs(name, padding, len(space))
    extras = windows.ints_per_axis(name, "output_padding", output_padding, len(space), lowest=0)
    result = _phases(x, weight, specs, groups, compute_type(dtype))
    for axis, (spec, (before, after)) in enumerate(zip(specs, pairs, strict=True), 2):
        length = (x.shape[axis] - 1) * spec.stride + spec.span + extras[axis - 2] - before - after
        require(length - 1, f"{name}: the padding {padding} leaves nothing of the result")
        result = _interleave(result, axis, spec, before, length)
    return _biased(name, result, bias, dtype)


def _operands(name: str, x: Operand, weight: Operand, groups: int) -> tuple[Tensor, Tensor, DType]:
    x, weight = spatial(name, x), tensor(name, weight)
    dtype = common_type([x, weight])
    check(dtype != dtypes.bool_, f"{name}: cannot take {dtype}", DTypeError)
    check(x.ndim == weight.ndim, f"{name}: the ranks of {x.shape} and weight {weight.shape} differ")
    fits = as_int(f"{name}'s groups", groups) > 0 and weight.shape[0] % int(groups) == 0
    check(fits, f"{name}: cannot split the weight {weight.shape} into {groups} groups")
    return x, weight, dtype


def _correlate(patches: Tensor, weight: Tensor, groups: int, dtype: DType) -> Tensor:
    """Multiply the windows `[batch, channels, *space, *window]` by the weight, and sum each."""
    outputs, channels, *window = weight.shape
    batch, space = patches.shape[0], patches.shape[2 : weight.ndim]
    patches = cast(patches, dtype).reshape(batch, groups, 1, channels, *space, *window)
    ones = [1] * len(space)
    weight = cast(weight, dtype).reshape(groups, outputs // groups, channels, *ones, *window)
    summed = [3, *range(patches.ndim - len(window), patches.ndim)]
    total = sum_of_products("conv", [patches.node, weight.node], summed)
    return Tensor(total).reshape(batch, outputs, *space)


def _biased(name: str, result: Tensor, bias: Operand, dtype: DType) -> Tensor:
    if bias is None:
        return cast(result, dtype)
    bias = tensor(name, bias)
    fits = bias.shape == result.shape[1:2]
    check(fits, f"{name}: needs a bias of shape {result.shape[1:2]}, not {bias.shape}")
    dtype = common_type([ops.zeros((), dtype), bias])
    return cast(result + on_axis(cast(bias, compute_type(dtype)), 1, result.ndim), dtype)


def _period(spec: WindowSpec) -> int:
    """The distance between the taps of a transposed convolution that land on the same outputs."""
    return spec.stride // math.gcd(spec.stride, spec.dilation)


def _phases(
    x: Tensor, weight: Tensor, specs: Sequence[WindowSpec], groups: int, dtype: DType
) -> Tensor:
    """A transposed convolution as a plain one, with an output channel for each phase.

    Each spatial axis becomes two, whose element `[q, p]` belongs at `q * stride + p * dilation`.
    """
    phases = [min(_period(spec), spec.size) for spec in specs]
    taps = [math.ceil(spec.size / phase) for spec, phase in zip(specs, phases, strict=True)]
    fills = [(0, t * p - s.size) for t, p, s in zip(taps, phases, specs, strict=True)]
    channels, outputs, rank = weight.shape[0] // groups, weight.shape[1], len(specs)
    split = [n for pair in zip(taps, phases, strict=True) for n in pair]
    weight = windows.padded(weight, fills).reshape(groups, channels, outputs, *split)
    tap_axes, phase_axes = range(3, weight.ndim, 2), range(4, weight.ndim, 2)
    weight = ops.flip(weight, axis=tuple(tap_axes)).transpose(0, 2, *phase_axes, 1, *tap_axes)

    plain = []
    for spec, size in zip(specs, taps, strict=True):
        dilation = spec.dilation * _period(spec) // spec.stride
        width = (size - 1) * dilation
        plain.append(WindowSpec(size, 1, dilation, before=width, after=width))
    filler_counts = {axis: after for axis, (_, after) in enumerate(fills) if after}
    result = _correlate_phases(
        windows.unfold("conv_transpose", x, plain), weight, filler_counts, groups, dtype
    )
    return result.transpose(0, 1, *[axis for i in range(2, 2 + rank) for axis in (i + rank, i)])


def _correlate_phases(
    patches: Tensor, weight: Tensor, filler_counts: dict[int, int], groups: int, dtype: DType
) -> Tensor:
    """Gives `[batch, groups * outputs, *phases, *space]`.

    The weight is `[groups, outputs, *phases, channels, *taps]`.
    `filler_counts` says, by spatial axis, how many of the last phases have a zero as first tap.
    They are computed apart, without it, since zero times an infinite input would give NaN.
    """
    rank = (weight.ndim - 3) // 2
    if not filler_counts:
        outputs, phases = weight.shape[1], weight.shape[2 : 2 + rank]
        weight = weight.reshape(groups * outputs * count(phases), *weight.shape[2 + rank :])
        result = _correlate(patches, weight, groups, dtype)
        return result.reshape(result.shape[0], groups * outputs, *phases, *result.shape[2:])
    (axis, fewer), *others = filler_counts.items()
    before, after = [slice(None)] * (2 + axis), [slice(None)] * (rank - 1 - axis)
    without_filler = (..., slice(1, None), *after)
    parts = [
        (patches, weight[(*before, slice(-fewer))]),
        (patches[without_filler], weight[(*before, slice(-fewer, None))][without_filler]),
    ]
    results = [_correlate_phases(*part, dict(others), groups, dtype) for part in parts]
    return ops.concat(results, axis=2 + axis)


def _interleave(x: Tensor, axis: int, spec: WindowSpec, start: Index, length: Index) -> Tensor:
    """Merge the phases that follow `axis` into it, and keep `length` outputs from `start`."""
    steps, period, others = x.shape[axis], _period(spec), [(0, 0)] * (x.ndim - axis - 2)
    x = windows.padded(x, [(0, period - x.shape[axis + 1]), *others])
    x = x.reshape(*x.shape[:axis], steps * period, *x.shape[axis + 2 :])
    if spec.stride == 1 or spec.dilation == 1:
        before, after = greatest(0, -start), max(high(start + length - x.shape[axis]), 0)
        return slice_axis(
            windows.padded(x, [(before, after), *others]), axis, start + before, length
        )
    # Solve `position = step * stride + phase * dilation`, which not every position can.
    position, common = ops.arange(start, start + length), spec.stride // period
    phase = position // common * pow(spec.dilation // common, -1, period) % period
    step = (position - phase * spec.dilation) // spec.stride
    reached = (position % common == 0) & (step >= 0) & (step < steps)
    values = ops.take(x, ops.where(reached, step * period + phase, 0), axis=axis)
    return ops.where(on_axis(reached, axis, x.ndim), values, 0)
