"""Views, copies and joins. Lumora's tensors have no strides, so a copy is no work."""

from itertools import accumulate
from math import prod
from typing import Any

from torch.fx import Node

import lumora as lm
from lumora.graph import least
from lumora.torch.aliases import root
from lumora.torch.aten.table import Site, along, at_least_1d, examples_of, translates
from lumora.torch.tensors import hint, inverse, memory_order


@translates("alias clone detach lift_fresh lift_fresh_copy _to_copy prims.convert_element_type")
def same(site: Site, x: lm.Tensor, *dtype: Any) -> lm.Tensor:
    return x


@translates("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze")
def reshape(site: Site, x: lm.Tensor, *how: Any) -> lm.Tensor:
    return lm.reshape(x, site.shape)


@translates("expand")
def expand(site: Site, x: lm.Tensor, size: Any, *, implicit: bool = False) -> lm.Tensor:
    return lm.broadcast_to(x, site.shape)


@translates("prims.broadcast_in_dim")
def spread(site: Site, x: lm.Tensor, shape: Any, axes: list[int]) -> lm.Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return lm.broadcast_to(lm.reshape(x, [sizes.get(i, 1) for i in range(len(shape))]), site.shape)


@translates("resize")
def resize(site: Site, x: lm.Tensor, size: list[Any]) -> lm.Tensor:
    count = prod(size)
    kept = lm.reshape(x, (x.size,))[: least(count, x.size)]
    return lm.reshape(lm.pad(kept, (0, count - kept.size)), size)


@translates("copy", unread="self")
def copy(site: Site, x: lm.Tensor, source: Any, non_blocking: bool = False) -> lm.Tensor:
    return lm.broadcast_to(lm.astype(source, site.dtype), site.shape)


@translates("permute")
def permute(site: Site, x: lm.Tensor, order: list[int]) -> lm.Tensor:
    return lm.permute_dims(x, order)


@translates("flip")
def flip(site: Site, x: lm.Tensor, axes: list[int]) -> lm.Tensor:
    return lm.flip(x, axis=axes) if x.ndim else x


@translates("view.dtype")
def reinterpret(site: Site, x: lm.Tensor, dtype: Any) -> lm.Tensor:
    """Between widths, the last axis holds the parts of each wider value, the lowest first."""
    old, new = x.dtype.itemsize, site.dtype.itemsize
    unsigned = {size: getattr(lm, f"uint{8 * size}") for size in (old, new)}
    bits = lm.astype(x, lm.uint8) if x.dtype == lm.bool else lm.bitcast(x, unsigned[old])
    places = lm.arange(0, 8 * max(old, new), 8 * min(old, new), dtype=unsigned[max(old, new)])
    if old > new:
        bits = lm.astype(bits[..., None] >> places, unsigned[new])
    elif old < new:
        parts = lm.astype(lm.reshape(bits, (*site.shape, new // old)), unsigned[new])
        bits = lm.sum(parts << places, axis=-1, dtype=unsigned[new])
    bits = lm.reshape(bits, site.shape)
    return bits if site.dtype == lm.bool else lm.bitcast(bits, site.dtype)


def _span(site: Site, dim: int, start: Any, length: Any, step: int, position: int) -> slice:
    """Guards hold a start on the side of each end where it was traced. The length is known."""
    x = site.examples[0]
    first, size = 0 if start is None else hint(site.examples[position]), x.shape[dim]
    if length == 0 or start is None or first < -hint(size):
        start = 0
    elif first < 0:
        start = start + site.translation.size(size)
    return slice(start, start + (length - 1) * step + 1 if length != 0 else 0, step)


@translates("slice.Tensor")
def slice_(
    site: Site, x: lm.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> lm.Tensor:
    return x[along(dim, _span(site, dim, start, site.shape[dim], step, 2))]


@translates("slice_scatter")
def slice_scatter(
    site: Site,
    x: lm.Tensor,
    source: lm.Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> lm.Tensor:
    return x.at[along(dim, _span(site, dim, start, source.shape[dim], step, 3))].set(source)


@translates("select.int")
def select(site: Site, x: lm.Tensor, dim: int, index: Any) -> lm.Tensor:
    return x[along(dim, index)]


@translates("select_scatter")
def select_scatter(site: Site, x: lm.Tensor, source: lm.Tensor, dim: int, index: Any) -> lm.Tensor:
    return x.at[along(dim, index)].set(source)


@translates("split_with_sizes")
def split(site: Site, x: lm.Tensor, sizes: list[Any], dim: int = 0) -> list[lm.Tensor]:
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [x[along(dim, slice(end - size, end))] for end, size in ends]


@translates("cat")
def concatenate(site: Site, parts: list[lm.Tensor], dim: int = 0) -> lm.Tensor:
    fitting = [lm.astype(x, site.dtype) for x in parts if x.shape != (0,)]
    return lm.concat(fitting, axis=dim) if fitting else parts[0]


@translates("repeat")
def repeat(site: Site, x: lm.Tensor, repeats: list[Any]) -> lm.Tensor:
    return lm.tile(x, tuple(repeats))


@translates("constant_pad_nd")
def pad(site: Site, x: lm.Tensor, widths: list[Any], value: Any = 0) -> lm.Tensor:
    """Widths come in pairs from the last axis, and a negative one cuts."""
    kept = [(0, 0)] * (x.ndim - len(widths) // 2)
    signs = [*map(hint, site.examples[1])]
    added = [width if sign >= 0 else 0 for width, sign in zip(widths, signs, strict=True)]
    padded = lm.pad(
        x, kept + [*zip(added[::2], added[1::2], strict=True)][::-1], constant_values=value
    )
    starts = [0] * len(kept) + [a - width for a, width in zip(added, widths, strict=True)][-2::-2]
    return padded[tuple(slice(a, a + n) for a, n in zip(starts, site.shape, strict=True))]


@translates("unfold")
def unfold(site: Site, x: lm.Tensor, dim: int, size: int, step: int) -> lm.Tensor:
    if size == 0:
        return lm.zeros(site.shape)
    return lm.reshape(lm.sliding_window(at_least_1d(x), size, dim, step=step), site.shape)


def _diagonal_of(length: Any, offset: int) -> tuple[Any, ...]:
    return ..., lm.arange(length) + max(-offset, 0), lm.arange(length) + max(offset, 0)


@translates("diagonal")
def diagonal(site: Site, x: lm.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> lm.Tensor:
    return lm.moveaxis(x, (dim1, dim2), (-2, -1))[_diagonal_of(site.shape[-1], offset)]


@translates("diagonal_scatter")
def diagonal_scatter(
    site: Site, x: lm.Tensor, source: lm.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> lm.Tensor:
    places = lm.moveaxis(x, (dim1, dim2), (-2, -1)).at[_diagonal_of(source.shape[-1], offset)]
    return lm.moveaxis(places.set(source), (-2, -1), (dim1, dim2))


def _owner(node: Node) -> Node | None:
    """The tensor that this operation's operand is a view of, if it fills its memory just once."""
    owner = root(node.all_input_nodes[0])
    return owner if memory_order(owner.meta["val"]) is not None else None


def _lacks_owner(node: Node) -> str:
    return "" if _owner(node) else "of an input that has gaps or repeats in memory"


def _places(site: Site, size: list[Any], stride: list[Any], offset: Any) -> tuple[Node, lm.Tensor]:
    """The tensor whose memory a strided view shows, and each element's place in that memory."""
    owner, to_size = _owner(site.node), site.translation.size
    assert owner is not None
    offset = to_size(site.examples[0].storage_offset()) if offset is None else offset
    places = lm.asarray(offset - to_size(owner.meta["val"].storage_offset()))
    for length, step in zip(size, stride, strict=True):
        places = places[..., None] + lm.arange(length) * step
    return owner, places


def _memory(site: Site, owner: Node) -> tuple[lm.Tensor, tuple[int, ...]]:
    order = memory_order(owner.meta["val"]) or ()
    return lm.permute_dims(site.translation.look_up(owner), order), order


@translates("as_strided", _lacks_owner)
def as_strided(site: Site, x: lm.Tensor, size: Any, stride: Any, offset: Any = None) -> lm.Tensor:
    owner, places = _places(site, size, stride, offset)
    memory = _memory(site, owner)[0]
    return lm.zeros(size) if 0 in size else lm.reshape(memory, (memory.size,))[places]


def _is_partial(node: Node) -> str:
    owner, x = _owner(node), examples_of(node)[0]
    is_whole = (
        owner and memory_order(x) is not None and hint(owner.meta["val"].numel()) == hint(x.numel())
    )
    return "" if is_whole else "into a part of a tensor"


@translates("as_strided_scatter", _is_partial)
def as_strided_scatter(
    site: Site, x: lm.Tensor, source: lm.Tensor, size: Any, stride: Any, offset: Any = None
) -> lm.Tensor:
    memory, order = _memory(site, site.node.all_input_nodes[0])
    flat = lm.reshape(memory, (memory.size,)).at[_places(site, size, stride, offset)[1]].set(source)
    return lm.permute_dims(lm.reshape(flat, memory.shape), inverse(order))
