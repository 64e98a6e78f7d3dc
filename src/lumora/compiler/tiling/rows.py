"""Keeps a row that a tile both reduces and writes out, such as a softmax's exponentials.

Otherwise the row would be computed twice: once along the reduced axis, and once along the output's.
"""

from collections.abc import Sequence
from dataclasses import replace

from lumora.compiler.choices import Kind
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import Stage, accessed_axes, stride
from lumora.compiler.tiling.builder import TileBuilder
from lumora.compiler.tiling.reductions import emit_reductions
from lumora.graph.index import Index, Var


def keep_rows(builder: TileBuilder, region: Region, axes: Axes) -> list[Expr]:
    """The region's values, with loads for the largest such row along one of the tile's `axes`."""
    values = [*region.values]
    if (found := _reduced_row(values, axes)) is None:
        return values
    row, axis, reduced = found
    if not builder.choose("row kept", builder.policy.row_options(row)):
        return values
    load = builder.materialise(emit_reductions(builder, [row])[0], "row")
    _warm_results(builder, load, region.targets)
    along_reduced: dict[Var, Index] = {axis: reduced.index}
    loads = {row: load, ex.substitute(row, along_reduced): ex.substitute(load, along_reduced)}
    return [ex.replace_outermost(value, loads.get) for value in values]


def _warm_results(builder: TileBuilder, row: Expr, targets: Sequence[Access]) -> None:
    """The row's stage is slow arithmetic, which can hide the wait for the results' cache lines."""
    steps = builder.scopes[-1]
    if not (steps and isinstance(stage := steps[-1], Stage) and stage.target == row.attr):
        return
    along = stage.registers.vector_axis
    alike = (x for x in targets if accessed_axes(x) == {*stage.axes} and not ex.load(x).parts)
    warmed = tuple(x for x in alike if along and stride(x, along) == 1)
    if warmed and builder.choose("results prefetched", [True, False], Kind.UNPRICED):
        steps[-1] = replace(stage, warmed=warmed)


def _reduced_row(values: list[Expr], axes: Axes) -> tuple[Expr, Axis, Axis] | None:
    """An expression along an output axis that also occurs along a reduced one, and those axes."""
    outside = ex.walk(values, into=lambda x: x.op not in (*ex.REDUCTIONS, "load"))
    for total in (x for x in outside if x.op in ex.REDUCTIONS and len(x.attr) == 1):
        terms, (reduced,) = set(ex.walk(total.args)), total.attr
        for axis in (
            axis for axis in axes if axis.extent == reduced.extent and axis not in total.free
        ):
            for x in (x for x in reversed(outside) if x.args and axis in x.free):
                # A reduction along the row could have the reduced axis's name, and capture it.
                is_plain = all(axis not in inner.free for inner in ex.reductions([x]))
                if is_plain and ex.substitute(x, {axis: reduced.index}) in terms:
                    return x, axis, reduced
    return None
