"""Tiles a region: splits its output axes into a grid, and builds the steps that one tile runs.

The steps are the region's reductions (`reductions.py`), and then the stores of its results. The
sizes on offer come from the device's `Policy.tile_sizes`.
"""

from dataclasses import replace
from math import prod

from lumora.compiler.choices import Chooser, Kind
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.crossing import Crossing, find_crossing
from lumora.compiler.ir.dot_matching import match_inline, split_long_sums
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.region import RangeGuard, Region
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, TileProgram, access_at
from lumora.compiler.policy.interface import LoopNest
from lumora.compiler.target import Dot
from lumora.compiler.tiling.builder import TileBuilder
from lumora.compiler.tiling.partition import Piece, can_partition, partition
from lumora.compiler.tiling.reductions import emit_reductions
from lumora.compiler.tiling.rows import keep_rows
from lumora.compiler.tiling.short_axes import merge_short_axis
from lumora.compiler.tiling.skipping import tile_condition
from lumora.graph import index as ix


def tile_region(region: Region, builder: TileBuilder) -> TileProgram:
    """The tile program for `region`. `builder` is new, and has the device's rules and policy."""
    crossing = find_crossing(region) if builder.policy.tuning.crosses_sums else None
    if crossing and not builder.choose("crossed", [True, False], Kind.STRUCTURE):
        crossing = None
    sizes, dots = _tile_sizes(replace(region, guard=None), builder), builder.target.dots
    grid: dict[ix.Var, ix.Index] = {}
    positions: dict[ix.Var, ix.Index] = {}  # Each output axis, as `tile * size + inner`.
    inner: dict[Axis, Axis] = {}
    for axis in region.axes:
        whole = Axis(axis.name, ix.substitute(axis.extent, positions))
        tile, count, inner[axis] = builder.split(whole, sizes[axis], f"tile_{axis}")
        positions[axis] = tile.index * sizes[axis] + inner[axis].index
        if count != 1:
            grid[tile] = count
    tiled = _at(region.map_values(lambda x: split_long_sums(x, dots)), positions)
    if crossing and sizes[crossing.axis] > 1:
        _emit_crossed(builder, region, crossing, positions, inner, grid)
    elif tiled.guard:
        _emit_guarded(builder, tiled, inner, tiled.guard)
    elif grid and (masked := tile_condition(tiled.values)):
        _emit_masked(builder, tiled, inner, *masked)
    else:
        _emit_results(builder, tiled, inner)
    order = [*grid.items()]
    if len(order) > 1 and builder.choose("last axis slowest", builder.policy.tile_orders(region)):
        order.insert(0, order.pop())
    body = tuple(builder.scopes[0])
    return TileProgram(region.buffers, region.sizes, (*order,), body, _ranked_dots(tiled, builder))


def _at(region: Region, positions: dict[ix.Var, ix.Index]) -> Region:
    targets = tuple(access_at(to, positions) for to in region.targets)
    return replace(region.map_values(lambda x: ex.substitute(x, positions)), targets=targets)


def _ranked_dots(region: Region, builder: TileBuilder) -> tuple[Dot, ...]:
    """The device's dot instructions, the chosen one first. A sum takes the first that fits it."""
    dots, sums = builder.target.dots, [x for x in region.exprs if x.op == "sum"]
    fitting = [dot.name for dot in dots if any(match_inline(x, (dot,)) for x in sums)]
    if len(fitting) < 2:
        return dots
    chosen = builder.choose("dot instruction", fitting, Kind.UNPRICED)
    return tuple(sorted(dots, key=lambda dot: dot.name != chosen))


def _tile_sizes(region: Region, builder: TileBuilder) -> dict[Axis, int]:
    reduced_extents = [x.attr[0].extent for x in region.exprs if x.op in ex.REDUCTIONS]
    starts = builder.policy.tile_shapes(region)
    start = starts[builder.choose("tile shape", [*starts], Kind.STRUCTURE)]
    sizes: dict[Axis, int] = {}
    for axis in reversed(region.axes):
        if axis in region.serial:  # Its positions must run in order, so one tile takes them all.
            sizes[axis] = axis.high + 1
        elif any(axis in ix.free(extent) for extent in reduced_extents):
            sizes[axis] = 1  # All points of a tile must reduce over the same range.
        else:
            offered = builder.policy.tile_sizes(region, axis, prod(sizes.values()))
            offered = [start.get(axis, offered[0]), *offered]
            options = [min(n, axis.high + 1) for n in offered]
            sizes[axis] = builder.choose(f"tile {axis}", options, Kind.SIZE)
    return sizes


def _emit_results(builder: TileBuilder, region: Region, inner: dict[Axis, Axis]) -> None:
    axes = [*inner.values()]
    values = keep_rows(builder, region, axes) if builder.stores_halos else [*region.values]
    _emit_stores(builder, region, inner, emit_reductions(builder, values))


def _emit_masked(
    builder: TileBuilder,
    region: Region,
    inner: dict[Axis, Axis],
    needs_sums: Expr,
    rest: list[Expr],
) -> None:
    """A fully masked tile, as above a triangle's diagonal, skips its sums and stores `rest`."""
    _emit_results(builder, region, inner)
    with_sums, choose = Conditional(needs_sums, tuple(builder.scopes[0])), builder.choose
    builder.scopes[0], builder.materialised, builder.choose = [], {}, Chooser({})
    _emit_stores(builder, region, inner, rest)
    without = Conditional(ex.negation(needs_sums), tuple(builder.scopes[0]))
    builder.scopes[0], builder.choose = [with_sums, without], choose


def _emit_crossed(
    builder: TileBuilder,
    region: Region,
    crossing: Crossing,
    positions: dict[ix.Var, ix.Index],
    inner: dict[Axis, Axis],
    grid: dict[ix.Var, ix.Index],
) -> None:
    """The crossed axis becomes a loop in one worker, whose iterations add to shared totals."""

    def results(is_crossed: bool) -> Region:
        own = [i for i in range(len(region.values)) if (i in crossing.results) == is_crossed]
        targets = tuple(region.targets[i] for i in own)
        return replace(region, targets=targets, values=tuple(region.values[i] for i in own))

    axis, whole = crossing.axis, Axis(f"{crossing.axis}_whole", crossing.axis.extent)
    builder.add_axis(whole, inner[axis])
    all_at_once, totals = {**positions, axis: whole.index}, {}
    for total, exchanged in crossing.exchanged.items():
        axes = builder.local_axes(ex.substitute(total, all_at_once))
        to = builder.allocate(axes, total.dtype, axes[-1])
        builder.emit_map(to, ex.const(0, total.dtype), axes)
        builder.crossed[ex.substitute(exchanged, positions)] = to, whole, inner[axis]
        totals[ex.substitute(total, all_at_once)] = ex.load(to)

    steps, builder.scopes[0], straight = builder.scopes[0], [], _at(results(False), positions)
    values = emit_reductions(builder, [*straight.values, *builder.crossed])
    _emit_stores(builder, straight, inner, values[: len(straight.values)])
    if tile := next((var for var in grid if var in ix.free(positions[axis])), None):
        builder.scopes[0] = [BlockLoop(tile, grid.pop(tile), tuple(builder.scopes[0]))]
    builder.scopes[0], builder.materialised = [*steps, *builder.scopes[0]], {}
    crossed, choose = _at(results(True), all_at_once), builder.choose
    values = [ex.replace_outermost(value, totals.get) for value in crossed.values]
    builder.choose = Chooser({})
    _emit_stores(builder, crossed, {**inner, axis: whole}, values)
    builder.choose = choose


def _emit_stores(
    builder: TileBuilder, region: Region, inner: dict[Axis, Axis], values: list[Expr]
) -> None:
    """Adds the stages that write the results. `inner` has the tile's part of each output axis."""
    serial = tuple(inner[axis] for axis in region.axes if axis in region.serial)
    parallel = [axis for axis in inner.values() if axis not in serial]
    # An axis that may be empty needs its loop even if the target's address does not depend on it.
    ordered = (*(axis for axis in parallel if not axis.high and axis.extent != 1), *serial)
    for i, (to, result) in enumerate(zip(region.targets, values, strict=True)):
        value = ex.compute("add", ex.load(to), result) if region.mode == "add" else result
        axes = tuple(axis for axis in parallel if axis in ex.load(to).free)
        if len(values) == 1 and not ordered and builder.fuse_epilogue(to, value, axes):
            return
        may_split = builder.stores_halos and not ordered and can_partition(value, axes)
        if may_split and builder.choose(f"out{i} partitioned", [True, False]):
            for piece in partition(Piece(to, value, axes), f"out{i}"):
                builder.emit_map(piece.target, piece.value, piece.axes)
            continue
        if builder.stores_halos and not ordered:
            to, value, axes = merge_short_axis(builder, Piece(to, value, axes), f"out{i}")
        nest = LoopNest(value, axes, writes=to)
        registers = builder.register_tile(f"out{i}", nest)
        value = builder.copy_operands(f"out{i}", "", nest, registers)
        builder.scopes[0].append(Stage(to, value, ordered + axes, registers, serial=ordered))


def _emit_guarded(
    builder: TileBuilder, region: Region, inner: dict[Axis, Axis], guard: RangeGuard
) -> None:
    """Stores the rewritten values if the guard passes, and else the values as written.

    Only one of the two is stored, because a result may overwrite an input that both read.
    """
    test, *results = emit_reductions(builder, [guard.test, *region.values])
    failed, steps, choose = builder.emit_any(test), builder.scopes[0], builder.choose
    builder.scopes[0] = []
    _emit_stores(builder, region, inner, results)
    passed = ex.compute("less", failed, ex.const(1, failed.dtype))
    steps.append(Conditional(passed, tuple(builder.scopes[0])))
    # The fallback shares no values with the fast path, and takes the default for every decision.
    builder.scopes[0], builder.materialised = [], {}
    builder.choose, builder.in_fallback = Chooser({}), True
    _emit_stores(builder, region, inner, emit_reductions(builder, [*guard.as_written]))
    has_failed = ex.compute("less", ex.const(0, failed.dtype), failed)
    steps.append(Conditional(has_failed, tuple(builder.scopes[0]), is_fallback=True))
    builder.scopes[0], builder.choose, builder.in_fallback = steps, choose, False
