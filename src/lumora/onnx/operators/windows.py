"""The attributes by which ONNX describes a window that slides over `[batch, channels, *space]`."""

from typing import Literal, NamedTuple, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.graph import high
from lumora.onnx.table import require
from lumora.onnx.values import Ints, Size, Sizes

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class SlidingWindow(NamedTuple):
    """The fields are the arguments of `lm.max_pool`. Each list has an entry per spatial axis."""

    size: Ints
    stride: Ints
    dilation: Ints
    padding: list[tuple[Size, Size]]
    ceil_mode: bool

    def patches(self, x: Tensor, fill: Tensor | int = 0) -> Tensor:
        """Every window of `x`, as `[batch, channels, *positions, *size]`."""
        x = lm.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=fill)
        for i, size in enumerate(self.size):
            x = lm.sliding_window(x, size, 2 + i, step=self.stride[i], dilation=self.dilation[i])
        return x


def make_window(
    shape: tuple[Size, ...],
    *,
    kernel_shape: Sizes,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
) -> SlidingWindow:
    """The window that a node's attributes describe, for an input of this `shape`."""
    rank = len(shape) - 2
    require(auto_pad == "NOTSET" or not any(pads or ()), f"cannot have both pads and {auto_pad}")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    fits = len(kernel_shape) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, f"its kernel, strides, dilations or pads do not fit an input of shape {shape}")
    padding: list[tuple[Size, Size]] = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):  # Pad just enough for `ceil(length / stride)` windows.
        for i, length in enumerate(shape[2:]):
            total = (kernel_shape[i] - 1) * dilations[i] - (length - 1) % strides[i]
            padding[i] = split_padding(total if high(total) > 0 else 0, auto_pad)
    # Automatic padding gives the same number of windows with or without `ceil_mode`.
    rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
    return SlidingWindow(list(kernel_shape), strides, dilations, padding, rounds_up)


def split_padding(total: Size, auto_pad: AutoPad) -> tuple[Size, Size]:
    """The padding before and after. SAME_UPPER puts an odd element at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
