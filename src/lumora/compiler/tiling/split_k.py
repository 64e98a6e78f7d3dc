"""A long reduction with few results is split across workers: parts first, then their merge."""

from dataclasses import replace

from lumora.compiler.algebra.online import at_least, rescaled, step
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Buffer, Expr, Region, volume
from lumora.compiler.target import Target
from lumora.graph import index as ix

FEW_RESULTS = 4096
MOST_PARTS = 512


def split(region: Region, choose: Chooser, target: Target) -> list[Region]:
    """The regions to run in turn. They pass their partial results through new buffers."""
    tests = [region.guard.test] if region.guard else []
    outer = ex.walk([*region.values, *tests], lambda x: x.op not in ex.REDUCTIONS)
    group = [x for x in outer if x.op in ex.REDUCTIONS]
    inside = [x for x in ex.walk(arg for x in group for arg in x.args) if x.op in ex.REDUCTIONS]
    waits = any(ex.axes_of(x) <= {*region.axes} for x in inside)
    if len({x.attr for x in group}) != 1 or waits or volume(region.axes) > FEW_RESULTS:
        return [region]
    axis, *rest = group[0].attr
    sizes = [max(size // volume(rest), 1) for size in target.part_sizes]
    sizes = [size for size in sizes if 2 * size <= axis.high + 1 <= MOST_PARTS * size]
    if not (size := choose("split", [0, *sizes])):
        return [region]

    part = Axis("part", ix.ceil_div(axis.extent, size))
    within = Axis(axis.name, ix.least(size, axis.extent - part.index * size))
    places: dict[Expr, Access] = {}
    partials = []
    for i, x in enumerate(group):
        axes = [part, *(a for a in region.axes if a in x.free)]
        buffer = Buffer(f"parts{i}", x.dtype, tuple(a.extent for a in axes))
        places[x] = Access(buffer, tuple(a.index for a in axes))
        args = tuple(ex.substitute(arg, {axis: part.index * size + within.index}) for arg in x.args)
        partials.append(ex.make(x.op, args, x.dtype, (within, *rest)))

    def merged(x: Expr) -> Expr | None:
        if x not in places:
            return None
        partial = ex.load(places[x])
        if len(x.args) > 1:
            factor = step(
                x,
                lambda peak: ex.load(places[peak]),
                lambda peak, floor: at_least(ex.rewrite(peak, merged), floor),
            )
            partial = rescaled(partial, factor)
        return ex.make(x.op, (partial,), x.dtype, (part,))

    buffers = region.buffers + tuple(place.buffer for place in places.values())
    first = Region((part, *region.axes), tuple(places.values()), tuple(partials), buffers)
    values = tuple(ex.rewrite(value, merged) for value in region.values)
    guard = region.guard and region.guard._replace(test=ex.rewrite(region.guard.test, merged))
    return [first, replace(region, values=values, buffers=buffers, guard=guard)]
