"""What a CPU prefers: tile sizes, block sizes, register tiles, packing and epilogues.

`compiler/policy/interface.py` documents each question, and `tuning.py` explains each number.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import prod

from lumora.backends.cpu import tuning
from lumora.backends.cpu.tile_shapes import balanced_shape, gathered_width, size_options
from lumora.compiler.choices import Chooser, Kind
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.dot_matching import needs_stage
from lumora.compiler.ir.expr import Axis, Expr, volume
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import (
    RegisterTile,
    is_shuffled,
    loads,
    panel_streams,
    possible_values,
    reuse,
    reused_weights,
    stride,
    transposed_loads,
)
from lumora.compiler.ir.windows import footprint
from lumora.compiler.lowering.strips import even_strips
from lumora.compiler.policy.interface import Lanes, LoopNest, Policy
from lumora.compiler.target import MIN_LANES, Target
from lumora.graph import index as ix


class CpuPolicy(Policy):
    def merge_options(self) -> Sequence[bool]:
        return [True, False]

    def tile_orders(self, region: Region) -> Sequence[bool]:
        return [True, False] if gathered_width(region, self.target) else [False, True]

    def tile_shapes(self, region: Region) -> Mapping[str, Mapping[Axis, int]]:
        """The balanced shape needs to know the sizes, and assumes that tiles are independent."""
        if region.sizes or region.serial or not region.axes:
            # Long tiles pack a weight only once, but a greedy search from short ones misses them.
            has_weights = any(buffer.panel for buffer in region.buffers)
            long = {x: tuning.LONG_TILE_SIZE for x in region.axes if not isinstance(x.extent, int)}
            return {"by reuse": {}} | ({"long": long} if long and has_weights else {})
        return {"balanced": balanced_shape(region, self.target), "by reuse": {}}

    def tile_sizes(self, region: Region, axis: Axis, inner_points: int) -> Sequence[int]:
        """The default, which comes first, is long only on axes along which a tile reuses work.

        It is only a starting point: `compiler/search/greedy.py`, or a search, may pick another.
        """
        length, results, panel = axis.high + 1, volume(region.axes), self.target.panel
        reductions = [x for x in region.exprs if x.op in ex.REDUCTIONS]
        operands = loads(*(x.args[0] for x in reductions))
        reused_bytes = [x.attr.buffer.nbytes for x in operands if axis not in x.free]
        if any(axis not in x.free for x in reductions):  # Each tile would repeat that reduction.
            default = length
        elif max(reused_bytes, default=0) > tuning.SMALL_OPERAND_BYTES:
            default = tuning.REUSE_TILE_SIZE if length > tuning.MAX_UNSPLIT_ROWS else length
        else:
            points = max([results, *(volume({*ex.axes_of(x), *x.attr}) for x in reductions)])
            # The size that gives a tile enough work, given its inner axes.
            wanted = max(tuning.MIN_TILE_POINTS * results // points // inner_points, 1)
            has_panels = any(x.attr.buffer.panel and axis in x.free for x in operands)
            if has_panels and axis == region.axes[-1]:
                wanted = max(wanted, tuning.MIN_TILE_PANELS * panel)
            default = max(size for size in tuning.TILE_SIZES if size <= wanted)
        # Even shares are rounded up to whole panels.
        unit = panel if length > tuning.MAX_UNROUNDED_PANELS * panel else 1
        tile_counts = (n * self.target.workers for n in tuning.TILES_PER_WORKER)
        shares = [-(-length // (tiles * unit)) * unit for tiles in tile_counts]
        # A reduction's results fill a local buffer, which must not outgrow the cache.
        largest = max(*tuning.TILE_SIZES, default) if reductions else length
        if axis == region.axes[-1] and (width := gathered_width(region, self.target)):
            default = largest = width
        others = [*tuning.TILE_SIZES, *shares] if region.sizes else size_options(axis, self.target)
        return [min(size, largest) for size in (default, *others, length)]

    def block_sizes(self, group: Sequence[Expr]) -> Sequence[int]:
        axis, *rest = group[0].attr
        default = max(tuning.BLOCK_SIZES)
        if any(needs_stage(x, self.target.dots) for x in ex.walk(x.args[0] for x in group)):
            default = tuning.NESTED_BLOCK_SIZE
        elif sum(side.high + 1 >= tuning.MIN_MATMUL_SIDE for side in ex.axes_of(*group)) > 1:
            default = tuning.MATMUL_BLOCK_SIZE
        # A block of weights that is read again for each row should stay in L2.
        kept = ex.axes_of(*group)
        weights = [x for x in loads(*group) if x.attr.buffer.panel]
        reread = (x for x in weights if reuse(x, [*kept]) > tuning.MAX_STREAMED_USES)
        if per_term := sum(volume(kept & x.free) * x.dtype.itemsize for x in reread):
            fitting = int(tuning.WEIGHT_L2_SHARE * self.target.far_cache) // per_term
            default = min(default, max(fitting, tuning.NESTED_BLOCK_SIZE))
        length, sizes = axis.high + 1, []
        for terms in (default, *tuning.BLOCK_SIZES):
            size = min(max(terms // volume(rest), 1), length)
            # A slightly smaller size that divides the axis leaves no short block at its end.
            divisors = (
                n
                for n in range(size, int(size * tuning.MIN_DIVISOR_SHARE), -1)
                if axis.extent == length // n * n
            )
            sizes.append(next(divisors, size))
        return sizes

    def copy_options(self, x: Expr, nest: LoopNest, registers: RegisterTile) -> Sequence[bool]:
        axes, along, uses = ex.axes_of(x), registers.vector_axis, _uses(x, nest)
        is_too_large = volume(nest.all_axes) > self.tuning.copy_elements * uses
        if uses <= 1 and not is_too_large and _is_crossed(x, nest, registers):
            return [True, False]  # The copy is transposed in registers.
        if x.op in ("const", "index", "holds") or uses <= 1 or is_too_large:
            return []
        default = len(ex.walk([x])) > tuning.MAX_UNPACKED_OPERATIONS
        if x.op != "load":
            default |= uses >= tuning.MIN_PACKED_USES
        elif along in axes and stride(x.attr, along, registers.lanes) != 1:
            # Each vector would be gathered lane by lane. A copy of windows keeps their stride.
            default = along not in footprint(x, nest.axes, nest.reduced).origins.values()
        elif not axes or x.attr.buffer.scope == "local":
            return []
        elif along in axes and len(axes) > 1 and not x.attr.buffer.panel:
            default |= uses >= tuning.MIN_PACKED_USES  # Its rows would become one stream.
        return [default, not default]

    def epilogue_options(self, operations: int) -> Sequence[bool]:
        """A fused epilogue's stores overlap the next register tile's arithmetic."""
        return [True, False] if operations <= tuning.MAX_EPILOGUE_OPERATIONS else [False]

    def register_tile(self, nest: LoopNest, lanes: Lanes, choose: Chooser) -> RegisterTile:
        return _RegisterTiler(self.target, nest, choose).tile(lanes)


class _RegisterTiler:
    """Makes the decisions for one stage's register tile, in order: later ones depend on earlier."""

    def __init__(self, target: Target, nest: LoopNest, choose: Chooser) -> None:
        self.target, self.nest, self.choose = target, nest, choose
        self.parts = ex.walk([nest.value], into=lambda x: x.op != "load")
        self.loads = [x for x in self.parts if x.op == "load"]
        self.weights = [x for x in self.loads if x.attr.buffer.panel]
        uses = {reuse(x, nest.all_axes) for x in self.weights}
        self._weights_are_used_once = uses == {1}

    def _streams(self, tile: RegisterTile) -> int:
        return max(panel_streams(x.attr, tile) for x in self.weights)

    def tile(self, lanes: Lanes) -> RegisterTile:
        ranked = sorted(lanes, key=lambda axis: self._vector_cost(axis, lanes[axis]))
        offered = {axis.name: axis for axis in ranked[: tuning.VECTOR_AXES_OFFERED]}
        along = offered[self.choose("vector", [*offered], Kind.VECTOR_AXIS)] if offered else None
        width = lanes[along] if along else 1
        if along and (along.high + 1) % width and self.nest.reduced and width > MIN_LANES:
            width = self.choose("lanes", [width, width // 2], Kind.UNPRICED)  # It may waste less.
        max_vectors = _vectors(along, width) if along else 1
        tile = RegisterTile(along, width, dot_unroll=tuning.DOT_UNROLL)
        if self.nest.reduced:
            return self._with_streams(self._with_rows(tile, max_vectors), max_vectors)
        if len(self.parts) <= tuning.MAX_SHORT_BODY:
            for rows in ranked:  # A map that reads along another axis transposes in registers.
                if lanes[rows] >= width and transposed_loads(self.nest.value, along, rows, width):
                    # What comes from outside the tile is read in the order of its memory.
                    sources = (x.attr.buffer for x in self.loads if x.attr != self.nest.writes)
                    is_distant = any(buffer.scope != "local" for buffer in sources)
                    return tile._replace(row_axis=rows, rows=width, rows_inside=is_distant)
        # Long dependency chains overlap when they are interleaved, and masks share their base.
        is_slow = any(x.op in tuning.INTERLEAVED_OPERATIONS for x in self.parts)
        counts = [n for n in tuning.INTERLEAVED_VECTORS if is_slow and n <= max_vectors]
        return tile._replace(vectors=self.choose("vectors", [*counts, 1]))

    def _vector_cost(self, axis: Axis, lanes: int) -> float:
        """Roughly the instructions for each element, with vectors along `axis`."""
        nest, full_lanes = self.nest, self.target.vector_bytes // 4
        fold = tuning.FOLD_COST * lanes / volume(nest.reduced) if axis in nest.reduced else 0
        filled = min((axis.high + 1) / _vectors(axis, lanes), lanes)
        cost = (1 + fold) * full_lanes / filled
        for x in [*self.loads, ex.load(nest.writes)] if nest.writes else self.loads:
            if axis in x.free and stride(x.attr, axis, lanes) != 1:  # It goes lane by lane.
                scatter = 1 if x.attr == nest.writes else 0
                varying = nest.value.free if scatter else x.free
                in_block_loop = any(var.name.startswith("block") for var in varying)
                copy = 1 if in_block_loop else tuning.HOISTED_COPY_COST
                step = stride(x.attr, axis, lanes)
                if step and is_shuffled(x.attr, step) and not scatter:
                    cost += step / reuse(x, nest.axes) ** 0.5
                else:
                    cost += full_lanes / _uses(x, nest) * copy + scatter
        return cost + tuning.REDUCED_AXIS_COST if axis in nest.reduced else cost

    def _with_rows(self, tile: RegisterTile, max_vectors: int) -> RegisterTile:
        """Gives a reduction's `tile` its rows and vectors, its unrolling and its loop order."""
        nest, along, last = self.nest, tile.vector_axis, self.nest.reduced[-1]
        others = [axis for axis in reversed(nest.axes) if axis != along and axis.high]
        row_axis = max(others, key=lambda axis: self._row_score(axis, along), default=None)
        max_rows, is_folded = row_axis.high + 1 if row_axis else 1, along in nest.reduced
        has_dots = any(x.op == "sum" for x in self.parts)
        unpacked = ex.walk([nest.value], into=lambda x: reuse(x, nest.all_axes) == 1)
        is_heavy = len(unpacked) > tuning.MAX_SHORT_BODY and not has_dots
        registers = self.target.registers // (tuning.HEAVY_REGISTER_DIVISOR if is_heavy else 1)
        registers -= tuning.DOT_REGISTERS if has_dots else 0
        is_static = row_axis is None or isinstance(row_axis.extent, int)
        shapes = [*_shapes(max_rows, max_vectors, registers, is_static)]
        if is_folded and max_rows >= tile.lanes > 1 and not is_heavy:  # A square folds fastest.
            shapes.insert(0, (tile.lanes, min(max_vectors, tuning.FOLDED_LOADS // tile.lanes)))
        if not is_folded and self._weights_are_used_once:
            shapes += _shapes(1, max_vectors, registers, is_static)
            sized = [tile._replace(row_axis=row_axis, rows=n, vectors=m) for n, m in shapes]
            sized.sort(key=lambda x: self._streams(x) > self.target.streams)
            shapes = [(x.rows, x.vectors) for x in sized]
        labelled = {f"{rows}x{vectors}": (rows, vectors) for rows, vectors in shapes}
        rows, vectors = labelled[self.choose("registers", [*labelled])]
        tile = tile._replace(row_axis=row_axis, rows=rows, vectors=vectors)
        if is_folded:
            return tile._replace(chains=tuning.INDEPENDENT_CHAINS)
        if rows * vectors > 1 and not (is_heavy or has_dots):
            in_full = [last.high + 1] if isinstance(last.extent, int) else []
            factors = tuning.UNROLL_FACTORS if last.high >= tuning.MAX_WINDOW else in_full
            tile = tile._replace(unroll=self.choose("unroll", [*factors, 1]))
        sliding = [x for x in self.loads if _slides(x, row_axis, last)]
        kept = sum(rows * (vectors if along in x.free else 1) for x in sliding)
        if tile.unroll > 1 and kept and rows * vectors + vectors + kept >= registers:
            # Neighbouring taps share their loads, but keeping those would spill accumulators.
            tile = tile._replace(reloads=self.choose("reloads", [True, False], Kind.UNPRICED))
        if max_rows > rows and max_vectors > vectors:
            # With rows inside, they all reread one strip of vectors, which should stay in L1.
            strip_bytes = volume(nest.reduced) * vectors * self.target.vector_bytes
            fits = has_dots or strip_bytes <= tuning.L1_SHARE * self.target.near_cache
            tile = tile._replace(rows_inside=self.choose("rows inside", [fits, not fits]))
        weights = reused_weights(nest.value, nest.axes, along)
        if not has_dots and any(reuse(x, nest.axes) >= 2 * rows for x in weights):
            looks_ahead = self.choose("looks ahead", [True, False], Kind.UNPRICED)
            tile = tile._replace(looks_ahead=looks_ahead)
        return tile

    def _row_score(self, axis: Axis, vector_axis: Axis | None) -> tuple[int, int]:
        """Rows run along the axis that shares the most vector loads, and then along the longest."""
        shared = [x for x in self.loads if axis not in x.free and vector_axis in x.free]
        return len(shared), min(axis.high, tuning.INDEPENDENT_CHAINS)

    def _with_streams(self, tile: RegisterTile, max_vectors: int) -> RegisterTile:
        """Decides how `tile` reads the operands that it hardly reuses, as in decoding."""
        uses = {x: reuse(x, self.nest.all_axes) for x in self.loads}
        streamed = [x.attr.buffer for x in uses if uses[x] <= tuning.MAX_STREAMED_USES]
        # Weights are read fastest as a few long streams, each with a panel's worth of vectors.
        run = self.target.panel // tile.lanes
        has_room = (
            run < tile.vectors <= max_vectors // tuning.MIN_SPREAD_TILES and tile.vectors % run == 0
        )
        if has_room and tile.vector_axis in self.nest.axes and any(x.panel for x in streamed):
            tile = tile._replace(spread=self.choose("spread", [run, 0]))
        if any(x.panel for x in streamed):  # The hardware's prefetcher stops at the end of a page.
            distances = [n // self._streams(tile) for n in tuning.WEIGHT_PREFETCH_BYTES]
            if not self.choose.is_cold:  # From a cache, prefetches only take the place of loads.
                distances.sort()
            ahead = self.choose("weight prefetch", distances, Kind.UNPRICED)
            tile = tile._replace(weight_prefetch=ahead)
        if tile.weight_prefetch and self._weights_are_used_once:
            pays = self.choose.is_cold and self.target.has_fast_non_temporal
            tile = tile._replace(non_temporal=self.choose("non-temporal", [pays, not pays]))
        # A state is read in bursts between other stages, too short for the hardware's prefetcher.
        if any(x.scope == "state" for x in streamed):
            tile = tile._replace(prefetch=self.choose("prefetch", tuning.PREFETCH_BYTES))
        return tile


def _slides(x: Expr, axis: Axis | None, tap: Axis) -> bool:
    """Whether a load is of a window that slides along `axis`."""
    return any({axis, tap} <= ix.free(position) for position in x.attr.at)


def _is_crossed(x: Expr, nest: LoopNest, tile: RegisterTile) -> bool:
    """Whether a map would load `x` lane by lane, though it is contiguous along another axis."""
    if x.op != "load" or x.parts or nest.reduced or tile.rows > 1 or tile.lanes == 1:
        return False
    others = (axis for axis in nest.axes if axis.high + 1 >= tile.lanes // 2)
    return any(transposed_loads(x, tile.vector_axis, axis, tile.lanes) for axis in others)


def _uses(x: Expr, nest: LoopNest) -> float:
    """How many points of a stage share each value of `x`, through broadcasts and windows."""
    distinct = ex.axes_of(footprint(x, nest.axes, nest.reduced).value)
    return volume(nest.all_axes) / volume(distinct)


def _vectors(axis: Axis, lanes: int) -> int:
    """How many vectors cover `axis`. On a static axis, a partial one at the end counts too."""
    length = axis.high + 1
    return (
        -(-length // lanes)
        if possible_values(axis.extent) == frozenset([length])
        else length // lanes
    )


@lru_cache(maxsize=1 << 10)
def _shapes(
    max_rows: int, max_vectors: int, registers: int, is_static: bool
) -> list[tuple[int, int]]:
    """The best shapes, as rows by vectors, whose accumulators fit beside their operands."""
    costs = {}
    for rows in (*tuning.TILE_ROWS, *(tuning.ODD_TILE_ROWS if is_static else ())):
        for vectors in tuning.TILE_VECTORS:
            operands = vectors + 1 if rows > 1 else tuning.ROW_OPERAND_REGISTERS
            fits = rows * vectors + operands <= registers or rows == vectors == 1
            if fits and rows <= max_rows and vectors <= max_vectors:
                whole = (max_rows if is_static else rows, max_vectors)
                row_parts = [(ix.high(x.iterations), x.copies) for x in even_strips(whole[0], rows)]
                parts = product(row_parts, _cover(whole[1], vectors))
                total = sum(m * n * _step_cost(r, v) for (m, r), (n, v) in parts)
                costs[rows, vectors] = total / prod(whole), -rows
    return sorted(costs, key=lambda shape: costs[shape])[: tuning.SHAPES_OFFERED]


def _cover(length: int, width: int) -> list[tuple[int, int]]:
    """How many strips of which width cover a length."""
    return [(length // width, width), (min(length % width, 1), length % width)]


def _step_cost(rows: int, vectors: int) -> float:
    """One step of a register tile, in multiplies. Too few accumulators leave it latency-bound."""
    return max(rows * vectors, tuning.INDEPENDENT_CHAINS) + tuning.LOAD_COST * (rows + vectors)
