"""How ONNX describes a window that slides over `[batch, channels, *space]`."""

from typing import Literal, NamedTuple, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx.folding import bounds
from lumora.onnx.table import require
from lumora.onnx.values import Ints, Size, Sizes

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window(NamedTuple):
    """Each field has an entry for each spatial axis."""

    size: Ints
    stride: Ints
    dilation: Ints
    padding: list[tuple[Size, Size]]

    @property
    def span(self) -> Ints:
        return [(n - 1) * d + 1 for n, d in zip(self.size, self.dilation, strict=True)]

    def patches(self, x: Tensor, fill: Tensor | int = 0) -> Tensor:
        """`[batch, channels, *positions, *size]`."""
        x = lm.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=fill)
        for axis, (size, step, dilation) in enumerate(zip(*self[:3], strict=True), 2):
            x = lm.sliding_window(x, size, axis, step=step, dilation=dilation)
        return x


def describe(
    shape: tuple[Size, ...],
    size: Sizes,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: AutoPad = "NOTSET",
) -> Window:
    rank = len(shape) - 2
    require(auto_pad == "NOTSET" or not any(pads or ()), f"cannot have both pads and {auto_pad}")
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    fits = len(size) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, f"its kernel, strides, dilations or pads do not fit an input of shape {shape}")
    window = Window(
        list(size), strides, dilations, list(zip(pads[:rank], pads[rank:], strict=True))
    )
    if not auto_pad.startswith("SAME"):
        return window
    padding = []
    for length, span, stride in zip(shape[2:], window.span, strides, strict=True):
        total = span - 1 - (length - 1) % stride
        padding.append(halves(total if bounds(total)[1] > 0 else 0, auto_pad))
    return window._replace(padding=padding)


def halves(total: Size, auto_pad: AutoPad) -> tuple[Size, Size]:
    """Padding before and after. SAME_UPPER puts an odd element at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
