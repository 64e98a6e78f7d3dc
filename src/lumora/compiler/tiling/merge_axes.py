"""Merges neighbouring axes that are contiguous in every access, such as height and width.

Vectors and register tiles can then cross the ends of rows, however short those are.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.windows import common_steps
from lumora.graph import index as ix
from lumora.graph.index import Shape


@lru_cache(maxsize=1 << 8)
def merge_axes(region: Region) -> Region:
    """Buffers keep their names and their memory, but not their shapes. Only static sizes merge."""
    has_loaded_index = any(x.parts and not x.args for x in region.exprs)
    if region.sizes or region.serial or has_loaded_index:
        return region
    lists = [region.axes, *(x.attr for x in region.exprs if x.op in ex.REDUCTIONS)]
    for outer, inner in dict.fromkeys(pair for axes in lists for pair in pairwise(axes)):
        uses = [axes for axes in lists if outer in axes or inner in axes]
        are_adjacent = all((outer, inner) in pairwise(axes) for axes in uses)
        if are_adjacent and outer.high and inner.high and (merged := _merge(region, outer, inner)):
            return merge_axes(merged)
    return region


def _merge(region: Region, outer: Axis, inner: Axis) -> Region | None:
    accesses = [x.attr for x in region.exprs if x.op == "load"]
    spans = {x.buffer: span for x in accesses if (span := _dimensions(x, outer, inner))}
    if any(x.buffer in spans and (x.guarded or x.buffer.panel) for x in accesses):
        return None
    buffers = {x: _reshaped(x, *span) for x, span in spans.items()}

    def reshape(x: Expr) -> Expr | None:
        if x.op != "load" or x.attr.buffer not in spans:
            return None
        (buffer, at, _), (first, end) = x.attr, spans[x.attr.buffer]
        flat = Buffer("", x.dtype, buffer.shape[first:end]).offset(at[first:end])
        return ex.load(Access(buffers[buffer], (*at[:first], flat, *at[end:])))

    if common_steps([reshape(x) or x for x in region.exprs], outer, inner) != (inner.extent, 1):
        return None
    both = Axis(inner.name, outer.extent * inner.extent)
    new_axes: dict[Axis, Axes] = {outer: (), inner: (both,)}

    def rebind(x: Expr) -> Expr | None:
        if x.op in ex.REDUCTIONS:
            axes = replace_axes(x.attr, new_axes)
            return ex.make(x.op, tuple(map(rewrite, x.args)), x.dtype, axes)
        return None if x.args else ex.substitute(reshape(x) or x, {outer: 0, inner: both.index})

    def rewrite(x: Expr) -> Expr:
        return ex.replace_outermost(x, rebind)

    return replace(
        region.map_values(rewrite),
        axes=replace_axes(region.axes, new_axes),
        targets=tuple(rewrite(ex.load(target)).attr for target in region.targets),
        buffers=tuple(buffers.get(x, x) for x in region.buffers),
    )


def _dimensions(access: Access, outer: Axis, inner: Axis) -> tuple[int, int] | None:
    """The range of dimensions that must become one, if the axes index several."""
    found = [i for i, at in enumerate(access.at) if not ix.free(at).isdisjoint((outer, inner))]
    return (found[0], found[-1] + 1) if len(found) > 1 else None


def _reshaped(buffer: Buffer, first: int, end: int) -> Buffer:
    old = buffer.shape
    shape: Shape = (*old[:first], ix.count(old[first:end]), *old[end:])
    return buffer._replace(shape=shape)
