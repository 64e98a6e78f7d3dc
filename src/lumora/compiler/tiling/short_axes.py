"""Merges a map's short innermost axis with the next one out, so that its stores fill whole vectors.

A region splits an axis where its reductions need the parts, as for the channels of a group norm or
the outputs of a Winograd tile. The map that writes the results no longer needs them.
"""

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import access_at, reuse, stride
from lumora.compiler.ir.windows import common_steps
from lumora.compiler.tiling.builder import TileBuilder
from lumora.compiler.tiling.partition import Piece
from lumora.graph.index import Index, Var


def merge_short_axis(builder: TileBuilder, piece: Piece, name: str) -> Piece:
    """`piece` with one axis in place of the two, if that is legal and chosen."""
    by_stride = {stride(piece.target, axis): axis for axis in piece.axes if axis.high}
    inner, lanes = by_stride.get(1), builder.target.vector_bytes // piece.value.dtype.itemsize
    if inner is None or not isinstance(inner.extent, int) or inner.extent >= lanes:
        return piece
    outer = by_stride.get(inner.extent)
    if outer is None or not _is_contiguous_across(ex.load(piece.target), outer, inner):
        return piece
    unmergeable = _unmergeable_parts(piece, outer, inner)
    # Each is copied into a buffer with both axes, which pays only if the copy is reused.
    if any(x.dtype == bool or reuse(x, piece.axes) < lanes for x in unmergeable):
        return piece
    if not builder.choose(f"{name} merges a short axis", [True, False]):
        return piece
    copies = {}
    for x in unmergeable:
        others = (axis for axis in builder.local_axes(x) if axis not in (outer, inner))
        axes = (*others, outer, inner)
        to = builder.local_buffer(axes, x.dtype, {})
        builder.emit_map(to, x, axes)
        copies[x] = ex.load(to)
    both = Axis(f"{outer}{inner}", outer.extent * inner.extent)
    builder.add_axis(both, inner)
    merged: dict[Var, Index] = {outer: 0, inner: both.index}
    value = ex.substitute(ex.replace_outermost(piece.value, copies.get), merged)
    axes = replace_axes(piece.axes, {outer: (), inner: (both,)})
    return Piece(access_at(piece.target, merged), value, axes)


def _unmergeable_parts(piece: Piece, outer: Axis, inner: Axis) -> list[Expr]:
    """The parts of the value that need the two axes separately, such as a scale for each group.

    Each is extended to the largest expression around it that other axes reuse.
    """
    leaves = (x for x in ex.walk([piece.value]) if x.indices or x.op in ex.REDUCTIONS)
    apart = {x for x in leaves if not _is_contiguous_across(x, outer, inner)}

    def is_unmergeable(x: Expr) -> bool:
        is_shared = reuse(x, [axis for axis in piece.axes if axis not in (outer, inner)]) > 1
        return x in apart or (is_shared and not apart.isdisjoint(ex.walk([x])))

    return [*filter(is_unmergeable, ex.walk([piece.value], into=lambda x: not is_unmergeable(x)))]


def _is_contiguous_across(x: Expr, outer: Axis, inner: Axis) -> bool:
    """Whether `x` depends on the two axes only through `outer * inner.extent + inner`."""
    if x.free.isdisjoint((outer, inner)):
        return True
    if x.parts:
        return False
    # A merged index may overrun its dimension only in a local buffer, because waits between kernels
    # are derived from the indices of the others.
    if (
        x.op == "load"
        and x.attr.buffer.scope == "local"
        and not (x.attr.guarded or x.attr.buffer.panel)
    ):
        step = stride(x.attr, inner)
        return step is not None and stride(x.attr, outer) == step * inner.extent
    return common_steps([x], outer, inner) == (inner.extent, 1)
