"""The windows that convolutions and pools slide over `[batch, channels, *space]`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from lumora.graph import greatest, primitives, require
from lumora.graph.index import Index, Shape
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_int, as_sizes
from lumora.ops.promotion import Operand, tensor

Setting: TypeAlias = int | Sequence[int]
# One width, one width or `(before, after)` for each spatial axis, "same" or "valid".
Padding: TypeAlias = int | str | Sequence[Any]
Pairs: TypeAlias = Sequence[tuple[Index, Index]]


def spatial(name: str, x: Operand) -> Tensor:
    x = tensor(name, x)
    check(x.ndim > 2, f"{name}: needs [batch, channels, *space], not the shape {x.shape}")
    return x


def check_choice(name: str, setting: str, value: Any, choices: Sequence[str]) -> None:
    check(value in choices, f"{name}: {setting} is one of {', '.join(choices)}, not {value!r}")


def per_axis(name: str, setting: str, value: Any, rank: int) -> list[Any]:
    """A setting for each of `rank` spatial axes, from one value or from a sequence."""
    values = list(value) if isinstance(value, Sequence) else [value]
    fits = len(values) in (1, rank)
    check(fits, f"{name}: the {setting} {value} does not fit {rank} spatial axes")
    return values * rank if len(values) == 1 else values


def ints_per_axis(name: str, setting: str, value: Any, rank: int, lowest: int = 1) -> list[int]:
    values = [as_int(f"{name}'s {setting}", n) for n in per_axis(name, setting, value, rank)]
    check(min(values) >= lowest, f"{name}: the {setting} must be at least {lowest}, not {value}")
    return values


def padding_pairs(name: str, padding: Padding, rank: int) -> Pairs:
    widths = [as_sizes(f"{name}'s padding", w) for w in per_axis(name, "padding", padding, rank)]
    fits = all(len(pair) in (1, 2) for pair in widths)
    check(fits, f"{name}: the padding {padding} is not a width or a pair for each axis")
    return [(pair[0], pair[-1]) for pair in widths]


def padded(x: Tensor, pairs: Pairs, fill: Any = 0) -> Tensor:
    """`x` with its last axes padded."""
    before, after = zip(*[(0, 0)] * (x.ndim - len(pairs)), *pairs, strict=True)
    return Tensor(primitives.pad(x.node, before, after, fill))


@dataclass(frozen=True)
class WindowSpec:
    """The window along one axis: its size, stride and dilation, and the padding at each end."""

    size: int
    stride: int
    dilation: int
    before: Index = 0
    after: Index = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def window_specs(
    name: str, space: Shape, size: Any, stride: Setting, padding: Padding, dilation: Setting
) -> list[WindowSpec]:
    """The checked windows of each axis of `space`, from the settings that a user gave."""
    sizes = ints_per_axis(name, "window", size, len(space))
    strides = ints_per_axis(name, "stride", stride, len(space))
    dilations = ints_per_axis(name, "dilation", dilation, len(space))
    unpadded = list(map(WindowSpec, sizes, strides, dilations))
    if isinstance(padding, str):
        check_choice(name, "a named padding", padding, ("same", "valid"))
        padding = list(map(_same_padding, space, unpadded)) if padding == "same" else 0
    pairs = padding_pairs(name, padding, len(space))
    for width in (width for pair in pairs for width in pair):
        require(width, f"{name}: the padding {padding} is negative")
    return [replace(s, before=a, after=b) for s, (a, b) in zip(unpadded, pairs, strict=True)]


def _same_padding(length: Index, spec: WindowSpec) -> tuple[Index, Index]:
    """The padding for `ceil(length / stride)` windows. If it is odd, the end gets more."""
    total = greatest(0, spec.span - 1 - (length - 1) % spec.stride)
    return total // 2, total - total // 2


def unfold(name: str, x: Tensor, specs: Sequence[WindowSpec], fill: Any = 0) -> Tensor:
    """A view of `x` whose last axes count the windows, followed by as many that run through one."""
    node = padded(x, [(spec.before, spec.after) for spec in specs], fill).node
    for axis, spec in enumerate(specs, x.ndim - len(specs)):
        length = node.shape[axis]
        message = f"{name}: a window that spans {spec.span} does not fit a padded size of {length}"
        require(length - spec.span, message)
        node = primitives.window(node, axis, spec.size, spec.stride, spec.dilation)
    return Tensor(node)
