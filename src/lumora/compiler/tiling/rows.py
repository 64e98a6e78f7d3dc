"""Stores a row that a tile both reduces and writes out, such as a softmax's exponentials.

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
    """Stores such a row, if one runs along the tile's `axes`. Gives the values, which load it."""
    values = [*region.values]
    if (found := _reduced_row(values, axes)) is None:
        return values
    row, axis, total = found
    if not builder.choose("row kept", builder.policy.row_options(row)):
        return values
    along_reduced: dict[Var, Index] = {axis: total.attr[0].index}
    term = ex.substitute(row, along_reduced)
    load = builder.materialise(emit_reductions(builder, [row])[0], "row")
    loads = {row: load, term: ex.substitute(load, along_reduced)}
    steps = builder.scopes[-1]
    if steps and isinstance(stage := steps[-1], Stage) and stage.target == load.attr:
        results = _results_to_prefetch(builder, stage, region.targets)
        stage = replace(stage, prefetched_results=results)
        is_summed = total.op == "sum" and total.args == (term,) and _can_sum(stage, axis)
        if is_summed and builder.choose("row summed as it is stored", [True, False]):
            stage = _with_sum(builder, stage, axis)
            loads[total] = ex.load(stage.target)
        steps[-1] = stage
    return [ex.replace_outermost(value, loads.get) for value in values]


def _results_to_prefetch(
    builder: TileBuilder, stage: Stage, targets: Sequence[Access]
) -> tuple[Access, ...]:
    """The row's stage is compute-bound, so it can hide the cache misses of the later stores."""
    along = stage.registers.vector_axis
    alike = (x for x in targets if accessed_axes(x) == {*stage.axes} and not ex.load(x).parts)
    found = tuple(x for x in alike if along and stride(x, along) == 1)
    options = [True, False] if found else [False]
    return found if builder.choose("results prefetched", options, Kind.UNPRICED) else ()


def _can_sum(stage: Stage, axis: Axis) -> bool:
    """Whether the map can also sum along `axis`.

    That sum is not cut into blocks, so each lane's part must be short enough to stay accurate.
    """
    tile = stage.registers
    return tile.vector_axis == axis and tile.rows == 1 and axis.high < ex.MAX_SUM_TERMS * tile.lanes


def _with_sum(builder: TileBuilder, stage: Stage, axis: Axis) -> Stage:
    """The map `stage` as a sum along `axis`, which stores its terms where the map did."""
    axes = tuple(x for x in stage.axes if x != axis)
    to = builder.allocate(axes, stage.value.dtype, axes[-1] if axes else None)
    registers = stage.registers._replace(chains=stage.registers.vectors)
    summed = replace(stage, kind="sum", reduced=(axis,), name=builder.new_name("sum"))
    return replace(summed, target=to, axes=axes, registers=registers, stored_terms=stage.target)


def _reduced_row(values: list[Expr], axes: Axes) -> tuple[Expr, Axis, Expr] | None:
    """Gives (row, axis, reduction): the row runs along an output axis, and is also reduced."""
    outside = ex.walk(values, into=lambda x: x.op not in (*ex.REDUCTIONS, "load"))
    for total in (x for x in outside if x.op in ex.REDUCTIONS and len(x.attr) == 1):
        terms, (reduced,) = set(ex.walk(total.args)), total.attr
        for axis in (
            axis for axis in axes if axis.extent == reduced.extent and axis not in total.free
        ):
            for x in (x for x in reversed(outside) if x.args and axis in x.free):
                # If a reduction inside `x` binds `reduced`, substituting for `axis` is unsound.
                is_plain = all(axis not in inner.free for inner in ex.reductions([x]))
                if is_plain and ex.substitute(x, {axis: reduced.index}) in terms:
                    return x, axis, total
    return None
