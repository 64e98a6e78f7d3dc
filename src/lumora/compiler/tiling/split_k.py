"""Split-K: a long reduction with few results runs in parts, which a second kernel then merges.

For attention with one query this is flash decoding: each part has its own maximum, and the merge
rescales the parts to the overall one.
"""

from collections.abc import Callable
from dataclasses import replace

from lumora.compiler.algebra.online import at_least, rescaled, rescaling_factor
from lumora.compiler.choices import Chooser, Kind
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.region import Region
from lumora.graph import index as ix


def split_k(
    region: Region, choose: Chooser, part_sizes: Callable[[Region, Axes, Axes], list[int]]
) -> list[Region]:
    """The regions to run in order: `region` itself, or its parts and their merge."""
    reductions = _splittable_reductions(region)
    first = reductions[0] if reductions else None
    sizes = part_sizes(region, first.attr, _nested_axes(first)) if first else []
    if not (size := choose("split", [0, *sizes], Kind.STRUCTURE)):
        return [region]

    axis, *inner_axes = reductions[0].attr
    part = Axis("part", ix.ceil_div(axis.extent, size))
    within = Axis(axis.name, ix.least(size, axis.extent - part.index * size))
    partial_results: dict[Expr, Access] = {}
    partial_values = []
    for i, x in enumerate(reductions):
        axes = [part, *(a for a in region.axes if a in x.free)]
        buffer = Buffer(f"parts{i}", x.dtype, tuple(a.extent for a in axes))
        partial_results[x] = Access(buffer, tuple(a.index for a in axes))
        args = tuple(ex.substitute(arg, {axis: part.index * size + within.index}) for arg in x.args)
        partial_values.append(ex.make(x.op, args, x.dtype, (within, *inner_axes)))

    def merge(x: Expr) -> Expr | None:
        if x not in partial_results:
            return None
        term = ex.load(partial_results[x])
        if len(x.args) > 1:  # An online sum.
            factor = rescaling_factor(
                x,
                lambda maximum: ex.load(partial_results[maximum]),
                lambda maximum, floor: at_least(ex.replace_outermost(maximum, merge), floor),
            )
            term = rescaled(term, factor)
        return ex.make(x.op, (term,), x.dtype, (part,))

    targets = tuple(partial_results.values())
    buffers = region.buffers + tuple(target.buffer for target in targets)
    parts = Region((part, *region.axes), targets, tuple(partial_values), buffers)
    values = tuple(ex.replace_outermost(value, merge) for value in region.values)
    guard = region.guard and region.guard._replace(
        test=ex.replace_outermost(region.guard.test, merge)
    )
    return [parts, replace(region, values=values, buffers=buffers, guard=guard)]


def _nested_axes(reduction: Expr) -> Axes:
    """The long inner axes of a reduction, which fusion has made into reductions of their own."""
    inner = reduction.args[0]
    return (*inner.attr, *_nested_axes(inner)) if inner.op == reduction.op else ()


def _splittable_reductions(region: Region) -> list[Expr]:
    """The outermost reductions, if they share their axes and none needs another one finished."""
    roots = [*region.values, region.guard.test] if region.guard else region.values
    outside = ex.walk(roots, into=lambda x: x.op not in ex.REDUCTIONS)
    outermost = [x for x in outside if x.op in ex.REDUCTIONS]
    inner = ex.reductions(arg for x in outermost for arg in x.args)
    has_earlier_pass = any(ex.axes_of(x) <= {*region.axes} for x in inner)
    return outermost if len({x.attr for x in outermost}) == 1 and not has_earlier_pass else []
