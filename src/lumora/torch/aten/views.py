"""Views, copies, concatenation and padding. Lumora has no strides, so a copy is free."""

from itertools import accumulate
from math import prod
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import lumora as lm
from lumora import Tensor
from lumora.graph import depends_on_data, greatest, least
from lumora.torch.aliasing import view_base
from lumora.torch.aten.table import AtenOp, at_least_1d, on_axis, translates
from lumora.torch.tensors import inverse_permutation, memory_order, size_hint


@translates("alias clone detach lift_fresh lift_fresh_copy _to_copy prims.convert_element_type")
def identity(op: AtenOp, x: Tensor, *dtype: Any) -> Tensor:
    """`FxTranslator.define` does the cast, where there is one."""
    return x


@translates("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze")
def reshape(op: AtenOp, x: Tensor, *how: Any) -> Tensor:
    return lm.reshape(x, op.shape)


@translates("expand")
def expand(op: AtenOp, x: Tensor, size: Any) -> Tensor:
    return lm.broadcast_to(x, op.shape)


@translates("prims.broadcast_in_dim")
def broadcast_in_dim(op: AtenOp, x: Tensor, shape: Any, axes: list[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return lm.broadcast_to(lm.reshape(x, [sizes.get(i, 1) for i in range(len(shape))]), op.shape)


@translates("resize")
def resize(op: AtenOp, x: Tensor, size: list[Any]) -> Tensor:
    count = prod(size)
    kept = lm.reshape(x, (x.size,))[: least(count, x.size)]
    return lm.reshape(lm.pad(kept, (0, count - kept.size)), size)


@translates("copy", shape_only="self")
def copy(op: AtenOp, x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return lm.broadcast_to(lm.astype(source, op.dtype), op.shape)


@translates("permute")
def permute(op: AtenOp, x: Tensor, order: list[int]) -> Tensor:
    return lm.permute_dims(x, order)


@translates("flip")
def flip(op: AtenOp, x: Tensor, axes: list[int]) -> Tensor:
    return lm.flip(x, axis=axes) if x.ndim else x


@translates("view.dtype")
def view_dtype(op: AtenOp, x: Tensor, dtype: Any) -> Tensor:
    """If the widths differ, the last axis holds the parts of each wider value, the lowest first."""
    old, new = x.dtype.itemsize, op.dtype.itemsize
    unsigned = {size: getattr(lm, f"uint{8 * size}") for size in (old, new)}
    bits = lm.astype(x, lm.uint8) if x.dtype == lm.bool else lm.bitcast(x, unsigned[old])
    shifts = lm.arange(0, 8 * max(old, new), 8 * min(old, new), dtype=unsigned[max(old, new)])
    if old > new:
        bits = lm.astype(bits[..., None] >> shifts, unsigned[new])
    elif old < new:
        parts = lm.astype(lm.reshape(bits, (*op.shape, new // old)), unsigned[new])
        bits = lm.sum(parts << shifts, axis=-1, dtype=unsigned[new])
    bits = lm.reshape(bits, op.shape)
    return bits if op.dtype == lm.bool else lm.bitcast(bits, op.dtype)


def _normalise_slice(
    op: AtenOp, dim: int, start: Any, length: Any, step: int, start_arg: int
) -> slice:
    """A slice of this `length` that has a non-negative start. `start_arg` is `start`'s position.

    A symbolic start is judged by its hint: PyTorch's guards keep it on that side of each end.
    """
    size = op.examples[0].shape[dim]
    if length == 0:
        return slice(0, 0, step)
    if free_unbacked_symbols([size, *(n for n in op.examples[start_arg:] if n is not None)]):
        # Sizes that depend on data have no hints and no guards.
        size, start = op.translator.size(size), 0 if start is None else start
        start = least(greatest(start - greatest(least(start, 0), -1) * size, 0), size)
        return slice(start, least(start + length * step, size), step)
    if start is None or size_hint(op.examples[start_arg]) < -size_hint(size):
        start = 0
    elif size_hint(op.examples[start_arg]) < 0:
        start = start + op.translator.size(size)
    return slice(start, start + (length - 1) * step + 1, step)


@translates("slice.Tensor")
def slice_(
    op: AtenOp, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if depends_on_data(x.shape[dim], *(n for n in (start, end) if n is not None)):
        return x[on_axis(dim, slice(start, end, step))]
    return x[on_axis(dim, _normalise_slice(op, dim, start, op.shape[dim], step, start_arg=2))]


@translates("slice_scatter")
def slice_scatter(
    op: AtenOp,
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Tensor:
    span = _normalise_slice(op, dim, start, source.shape[dim], step, start_arg=3)
    return x.at[on_axis(dim, span)].set(source)


@translates("select.int")
def select(op: AtenOp, x: Tensor, dim: int, index: Any) -> Tensor:
    return x[on_axis(dim, index)]


@translates("select_scatter")
def select_scatter(op: AtenOp, x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    return x.at[on_axis(dim, index)].set(source)


@translates("split_with_sizes")
def split(op: AtenOp, x: Tensor, sizes: list[Any], dim: int = 0) -> list[Tensor]:
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [x[on_axis(dim, slice(end - size, end))] for end, size in ends]


@translates("cat")
def concatenate(op: AtenOp, parts: list[Tensor], dim: int = 0) -> Tensor:
    """PyTorch ignores a part of shape `(0,)`, whatever the rank of the others."""
    nonempty = [lm.astype(x, op.dtype) for x in parts if x.shape != (0,)]
    return lm.concat(nonempty, axis=dim) if nonempty else parts[0]


@translates("repeat")
def repeat(op: AtenOp, x: Tensor, repeats: list[Any]) -> Tensor:
    return lm.tile(x, tuple(repeats))


@translates("constant_pad_nd")
def pad(op: AtenOp, x: Tensor, widths: list[Any], value: Any = 0) -> Tensor:
    """Widths come in `(before, after)` pairs, starting from the last axis. A negative one crops."""
    added = [
        greatest(width, 0) if free_unbacked_symbols(example) else width * (size_hint(example) >= 0)
        for width, example in zip(widths, op.examples[1], strict=True)
    ]
    padding: list[Any] = [(0, 0)] * x.ndim
    starts = [0] * x.ndim
    for i in range(len(widths) // 2):
        padding[-1 - i] = added[2 * i], added[2 * i + 1]
        starts[-1 - i] = added[2 * i] - widths[2 * i]
    padded = lm.pad(x, padding, constant_values=value)
    return padded[tuple(slice(a, a + n) for a, n in zip(starts, op.shape, strict=True))]


@translates("unfold")
def unfold(op: AtenOp, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if size == 0:
        return lm.zeros(op.shape)
    return lm.reshape(lm.sliding_window(at_least_1d(x), size, dim, step=step), op.shape)


def _diagonal_subscript(length: Any, offset: int) -> tuple[Any, ...]:
    return ..., lm.arange(length) + max(-offset, 0), lm.arange(length) + max(offset, 0)


@translates("diagonal")
def diagonal(op: AtenOp, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return lm.moveaxis(x, (dim1, dim2), (-2, -1))[_diagonal_subscript(op.shape[-1], offset)]


@translates("diagonal_scatter")
def diagonal_scatter(
    op: AtenOp, x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    matrices = lm.moveaxis(x, (dim1, dim2), (-2, -1))
    updated = matrices.at[_diagonal_subscript(source.shape[-1], offset)].set(source)
    return lm.moveaxis(updated, (-2, -1), (dim1, dim2))


def _dense_base(node: Node) -> Node | None:
    """The tensor that the node's first operand is a view of, unless it has gaps or overlaps."""
    base = view_base(node.all_input_nodes[0])
    return base if memory_order(base.meta["val"]) is not None else None


def _lacks_dense_base(node: Node) -> str:
    return "" if _dense_base(node) else "of an input that has gaps or repeats in memory"


def _strided_offsets(
    op: AtenOp, size: list[Any], stride: list[Any], offset: Any
) -> tuple[Node, Tensor]:
    """The base tensor of a strided view, and each element's offset in the base's memory."""
    base, to_size = _dense_base(op.node), op.translator.size
    assert base is not None
    offset = to_size(op.examples[0].storage_offset()) if offset is None else offset
    offsets = lm.asarray(offset - to_size(base.meta["val"].storage_offset()))
    for length, step in zip(size, stride, strict=True):
        offsets = offsets[..., None] + lm.arange(length) * step
    return base, offsets


def _in_memory_order(op: AtenOp, base: Node) -> tuple[Tensor, tuple[int, ...]]:
    """A node's tensor with its axes in the order of PyTorch's strides, and that order."""
    order = memory_order(base.meta["val"]) or ()
    return lm.permute_dims(op.translator.look_up(base), order), order


@translates("as_strided", _lacks_dense_base)
def as_strided(op: AtenOp, x: Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    base, offsets = _strided_offsets(op, size, stride, offset)
    memory = _in_memory_order(op, base)[0]
    return lm.zeros(size) if 0 in size else lm.reshape(memory, (memory.size,))[offsets]


def _covers_part_of_base(node: Node) -> str:
    base, x = _dense_base(node), node.all_input_nodes[0].meta["val"]
    is_as_large = base and size_hint(base.meta["val"].numel()) == size_hint(x.numel())
    return "" if is_as_large and memory_order(x) is not None else "into a part of a tensor"


@translates("as_strided_scatter", _covers_part_of_base)
def as_strided_scatter(
    op: AtenOp, x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any = None
) -> Tensor:
    memory, order = _in_memory_order(op, op.node.all_input_nodes[0])
    _, offsets = _strided_offsets(op, size, stride, offset)
    flat = lm.reshape(memory, (memory.size,)).at[offsets].set(source)
    return lm.permute_dims(lm.reshape(flat, memory.shape), inverse_permutation(order))
