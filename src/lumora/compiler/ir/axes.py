"""Replaces and splits axes, in lists of them and in expressions."""

from collections.abc import Mapping

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.graph.index import Index, Var


def replace_axes(axes: Axes, new: Mapping[Axis, Axes]) -> tuple[Axis, ...]:
    """`axes`, with each key of `new` replaced by its axes. An empty entry removes the axis."""
    return tuple(part for axis in axes for part in new.get(axis, (axis,)))


def split_axis(root: Expr, axis: Axis, outer: Axis, inner: Axis) -> Expr:
    """`root` with `axis` as `outer * inner.extent + inner`, also where it is reduced."""

    def split_reduction(x: Expr) -> Expr | None:
        if x.op not in ex.REDUCTIONS or axis not in x.attr:
            return None
        body = split_axis(x.args[0], axis, outer, inner)
        return ex.make(x.op, (body,), x.dtype, replace_axes(x.attr, {axis: (outer, inner)}))

    position: dict[Var, Index] = {axis: outer.index * inner.extent + inner.index}
    return ex.substitute(ex.replace_outermost(root, split_reduction), position)
