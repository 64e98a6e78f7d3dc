"""The CPU's cost features: counts of what a tile program asks of its busiest worker.

The cost model predicts a time as the sum of each feature times a weight. The weights are in
`fitted_costs.py`, and what the autotuner measures on a machine corrects them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import gcd, prod

import numpy as np

from lumora.backends.cpu import tuning
from lumora.backends.cpu.block_skipping import executed_shares
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir import tiles
from lumora.compiler.ir.buffers import Access, Panel
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import (
    RegisterTile,
    Stage,
    TileProgram,
    first_tile_value,
    possible_values,
    stride,
)
from lumora.compiler.lowering.lower import is_transposed, may_overrun, row_strips
from lumora.compiler.lowering.strips import strip_mine
from lumora.compiler.target import Target
from lumora.graph import index as ix
from lumora.graph.index import Index, Sizes, Var

Counts = defaultdict[str, float]
# Nanoseconds for one of each, on a typical core, as estimated by hand. The fit starts from these.
UNFITTED = {
    "issue": 0.33,  # A cycle of the busiest execution port, or of waiting for an accumulator.
    "map issue": 0.3,  # The same in a stage that reduces nothing.
    "loads": 0.07,  # What a load adds even where arithmetic is the limit.
    "split": 0.1,  # A vector that is loaded or stored across two cache lines.
    "loops": 1.0,  # The start of an innermost loop.
    "conflicts": 0.5,  # A load whose cache line was evicted by others of the same set.
    "resident": 0.008,  # A byte of a small buffer, which earlier work has left in L2.
    "written": 0.02,  # A byte of a result that is too large for the workers' L2 caches.
    "kept": 0.008,  # A byte of a smaller one.
    "gather": 0.35,  # A lane that is loaded or stored on its own.
    "branches": 0.1,  # An iteration of an innermost loop.
    "spills": 0.4,  # A register that is spilled in such an iteration.
    "ends": 0.33,  # A cycle of a register tile's prologue or epilogue.
    "near": 0.0007,  # A byte from the second-level cache.
    "starved": 0.015,  # Such a byte, beyond what arrives while the arithmetic runs.
    "far": 0.02,  # A byte from the shared cache.
    "stalled": 0.04,  # A far or written byte, beyond what moves while the arithmetic runs.
    "cold": 0.025,  # A byte from main memory.
    "hidden": 0.005,  # A far byte that streams in behind a matrix product's arithmetic.
    "one stream": 0.03,  # A cold byte, divided by the number of streams that are read at once.
    "restarts": 80.0,  # The start of a cold stream, before the hardware prefetches it.
    "runs": 3.0,  # A jump to a new place in memory.
    "strided": 1.0,  # A step of a sum that lands far from the one before.
    "tiles": 40.0,  # Claiming and starting a tile.
    "waves": 300.0,  # Starting a kernel, and again if its workers must meet at its end.
}
# Vector instructions for each operation, if not one.
_INSTRUCTIONS = {"exp2": 14, "log2": 24, "sin": 34, "div": 6, "sqrt": 8, "mod": 60, "const": 0.0}
_INSTRUCTIONS |= {"bitcast": 0, "cast": 1.5, "select": 1.5, "index": 2, "holds": 3, "masked": 3}
_IN_DOTS = {"cast": 0.1, "add": 0.4}  # A dot instruction does most of its own widening and adding.
_COMBINE_INSTRUCTIONS = {"": 0, "max": 4}  # A maximum that keeps NaN also compares and blends.
_PORTS, _LATENCY = 2, 4  # The loads or multiplies that start in a cycle, and their cycles.
_WAY_BYTES, _WAYS, _LINE_BYTES = 4096, 8, 64  # Of the first-level cache.
_SHUFFLE_INSTRUCTIONS = 4  # To pick lanes out of two vectors.
_PARTIAL_STORE_CYCLES = 3
_SPARE_REGISTERS = 1.3  # Beside accumulators and vectors. C compilers spill a tile that just fits.
_OVERLAPPED_STEPS = 16  # About this many steps of the next sum are within the reorder buffer.
_TILE_CYCLES, _FOLD_CYCLES = 8, 4  # To start a register tile, and one that is folded at its end.
_SQUARE_FOLD_COST = 2  # For each row, if as many rows as lanes are folded together.
_L2_SHARE = 0.75  # The fraction of L2 that a tile can count on keeping.
_NEAR_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 24, 3  # Bandwidth from L2, and from beyond it.
_INTERMEDIATE_SHARE = 0.4  # The fraction of all L2 for one buffer: a kernel keeps two there.
_MAX_STREAMS = 4  # Reading more streams at once gains no bandwidth.
_FAST_NON_TEMPORAL, _SLOW_NON_TEMPORAL = 0.6, 2  # Their stalls, relative to ordinary prefetches.
# The fraction of a cold weight's bytes that a kernel still waits for:
_AWAITED_WITH_LOOKAHEAD = 0.25  # The first panels, and those whose prefetches come too late.
_AWAITED_WHEN_GATHERED = 0.25  # Most blocks of rows gather the same weights as the one before.
_PIECEWISE_PENALTY = 1.5  # For a row that several register tiles fetch, each in part.
_STREAM_BYTES = 512  # The hardware prefetches runs this long, but not across jumps this long.
_ALIASING_BYTES = 2048  # Addresses this far apart compete for a few sets of the cache.
_ALIASED_GATHER, _ALIASED_STEP = 4, 3  # How many times slower that makes a gather, and a sum.


def operations_per_element(weights: Mapping[str, float], target: Target) -> float:
    """How many operations on one float32 take as long as writing or reading it beyond L2."""
    traffic = target.vector_bytes * (weights["far"] + weights["written"] + weights["stalled"]) / 2
    return (traffic + weights["loads"] + weights["map issue"]) * _PORTS / weights["map issue"]


def products_per_element(weights: Mapping[str, float], target: Target) -> float:
    """How many multiply-adds in register tiles take as long as reading a float32 from memory."""
    vector = target.vector_bytes * (weights["cold"] + weights["one stream"] / _MAX_STREAMS)
    return vector * _PORTS / weights["issue"]


def features(program: TileProgram, sizes: Sizes, target: Target, cold: bool) -> Counts:
    """`cold` says that weights and states come from main memory."""
    program = replace(program, body=program.fast_path)
    grid = {var: first_tile_value(count, sizes) for var, count in program.grid}
    overflows_l2 = sum(buffer.nbytes for buffer in program.locals) > target.far_cache * _L2_SHARE
    per_tile, heaviest = Counts(float), (0.0, 1.0)
    shares = executed_shares(program.body, grid, sizes)
    for (stage, loops), share in zip(tiles.stages(program.body), shares, strict=True):
        blocks = {loop.block: first_tile_value(loop.count, sizes) for loop in loops}
        # Half of an epilogue's work hides behind the reduction's.
        times, fill = prod(blocks.values()) * share / (2 if stage.is_epilogue else 1), 1.0
        extents = {}
        for axis in stage.axes + stage.reduced:
            extents[axis], own_fill = _longest_and_fill(axis.extent, grid | blocks, sizes)
            times *= own_fill
            fill *= own_fill if grid.keys() & ix.free(axis.extent) else 1
        counts = _stage(stage, (*extents.items(),), target, cold, overflows_l2)
        for name, amount in counts.items():
            per_tile[name] += amount * times
        heaviest = max(heaviest, (counts.get("issue", 0) * times, fill or 1.0))
    tile_count, (_, fill) = prod(grid.values()), heaviest
    rounds = -(-tile_count // target.workers)
    busiest = max(rounds, 1 / fill)  # In average tiles, of which a full one is `1 / fill`.
    if tile_count > 1:  # The last tile leaves the other workers idle, longer if tiles are uneven.
        busiest += (1 + tuning.STRAGGLER_TILES - fill) / fill
    totals = {name: amount * busiest for name, amount in per_tile.items()}
    return defaultdict(float, totals, tiles=rounds, waves=2 if tile_count > 1 else 1)


def _longest_and_fill(extent: Index, counts: Sizes, sizes: Sizes) -> tuple[int, float]:
    """An axis's greatest length in any tile or block, and its mean length as a share of that."""
    if isinstance(extent, int):
        return extent, 1.0
    own = tuple((var, counts.get(var, 1), sizes.get(var, 0)) for var in ix.free(extent))
    return _lengths(extent, own)


@lru_cache(maxsize=1 << 12)
def _lengths(extent: Index, ranges: tuple[tuple[Var, int, int], ...]) -> tuple[int, float]:
    """`ranges` has each variable with the count of its values and the first of them."""
    grid = np.ix_(*(first + np.arange(max(count, 1)) for _, count, first in ranges))
    values = {var: along for (var, _, _), along in zip(ranges, grid, strict=True)}
    lengths = np.maximum(ix.evaluate(extent, values.__getitem__, np.minimum), 0)
    longest = int(lengths.max())
    return longest, float(lengths.mean()) / longest if longest else 1.0


@lru_cache(maxsize=1 << 12)  # Neighbouring schedules differ in few of their stages.
def _stage(
    stage: Stage, lengths: tuple[tuple[Axis, int], ...], target: Target, cold: bool, overflows: bool
) -> Mapping[str, float]:
    """The features of one run of a stage. If `overflows`, local buffers do not fit in L2."""
    counts = _arithmetic(stage, dict(lengths), target)
    for access in dict.fromkeys(stage.accesses):
        traffic = _Traffic(stage, access, dict(lengths))
        traffic.count_rereads(counts, target, overflows)
        traffic.count_conflicts(counts)
        if access.buffer.scope != "local":
            is_non_temporal = stage.registers.non_temporal and access.buffer.panel is not None
            is_cold = (cold and access.buffer.scope != "data") or is_non_temporal
            traffic.count_first_read(counts, target, is_cold)
    cycles = counts["issue"] + counts["map issue"]
    counts["starved"] = max(counts["near"] - _NEAR_BYTES_PER_CYCLE * cycles, 0)
    distant = counts["far"] + counts["hidden"] + counts["written"]
    counts["stalled"] = max(distant - _FAR_BYTES_PER_CYCLE * cycles, 0)
    return counts


@lru_cache(maxsize=1 << 12)
def _instructions(value: Expr, tile: RegisterTile) -> list[tuple[str, frozenset[Var], float]]:
    """For each operation at one point: its kind, the variables it depends on, its instructions."""
    along, inline = tile.vector_axis, _inline_sum_axes(value)
    vectors = [x for x in tiles.loads(value) if along in x.free]
    gathered = {x for x in vectors if stride(x.attr, along, tile.lanes) != 1}
    panels = [x.attr.buffer.panel for x in vectors if x not in gathered]
    group = max((panel.group for panel in panels if panel), default=1)
    found: list[tuple[str, frozenset[Var], float]] = []
    parts = (x for x in ex.walk([value]) if x.free)
    if along and tile.row_axis and tile.rows > 1:  # A square is transposed in registers.
        transposed = tiles.transposed_loads(value, along, tile.row_axis, tile.lanes)
        shuffles = 2 * (tile.lanes.bit_length() - 1) * len(transposed)
        found.append(("compute", frozenset([along, tile.row_axis]), shuffles))
        gathered.difference_update(transposed)
    for x in parts:
        kind = "load" if x.op == "load" else "compute"
        amount = _INSTRUCTIONS.get("masked" if kind == "load" and x.attr.margins else x.op, 1)
        step = stride(x.attr, along, tile.lanes) if x in gathered else None
        if step and tile.has_masks and tiles.is_shuffled(x.attr, step):
            found.append(("compute", x.free, (step - 1) * _SHUFFLE_INSTRUCTIONS))
            amount *= step
        elif x in gathered:
            kind, amount = "gather", amount * _gather_cost(x.attr, along)
        if terms := sum(n for axis, n in inline.items() if axis in x.free):
            amount = _IN_DOTS.get(x.op, 1) * terms / group
        found.append((kind, x.free, amount))
        if kind == "load" and along and along in x.free and x not in gathered:
            found.append(("split", x.free, _split_share(x.attr, along, tile.lanes)))
    return found


@lru_cache(maxsize=1 << 12)
def _split_share(access: Access, axis: Axis, lanes: int) -> float:
    """Of the vectors along `axis`, the share that lies across two cache lines."""
    if access.buffer.panel:
        return 0
    terms, start = ix.parts(access.buffer.offset(access.at))
    alignment = gcd(lanes, start, *(step for atom, step in terms if atom != axis))
    return (lanes - alignment) * access.buffer.dtype.itemsize / _LINE_BYTES


def _gather_cost(access: Access, axis: Axis | None) -> int:
    jump = abs(stride(access, axis) or 0) * access.buffer.dtype.itemsize
    return _ALIASED_GATHER if jump >= _ALIASING_BYTES and jump % (_ALIASING_BYTES // 2) == 0 else 1


def _inline_sum_axes(value: Expr) -> dict[Axis, int]:
    return {x.attr[0]: x.attr[0].extent for x in ex.walk([value]) if x.op == "sum"}


def _arithmetic(stage: Stage, extents: Mapping[Axis, int], target: Target) -> Counts:
    """Follows the loops that lowering would emit, for each shape of register tile in them."""
    tile, along, row_axis = stage.registers, stage.registers.vector_axis, stage.registers.row_axis
    counts, is_folded = Counts(float), along in stage.reduced
    length = extents[along] if along else 1
    length += -length % tile.lanes if may_overrun(stage) else 0
    outer = prod(extents[axis] for axis in stage.axes if axis not in (along, row_axis))
    inner = prod(extents[axis] for axis in stage.reduced if axis != along)
    has_masks = (
        tile.has_masks and along is not None and len(possible_values(along.extent) or "any") <= 2
    )
    is_fma = stage.kind == "sum" and stage.value.op == "mul"
    combine = 0 if is_fma else _COMBINE_INSTRUCTIONS.get(stage.kind, 1)
    scatters = not stage.kind and along and stride(stage.target, along, tile.lanes) != 1
    scatter = _gather_cost(stage.target, along) if scatters else 0
    is_stored = not (scatters or is_folded)
    split_stores = _split_share(stage.target, along, tile.lanes) if along and is_stored else 0
    for rows, _, _, row_count, _ in row_strips(stage, extents[row_axis] if row_axis else 1):
        strips = outer * ix.high(row_count)
        if is_folded:
            fold = _SQUARE_FOLD_COST if rows == tile.lanes else tuning.FOLD_COST
            merges = rows * (tile.accumulators(rows) + fold)
            counts["issue"] += strips * (_FOLD_CYCLES + merges * (1 + combine / _PORTS))
        for vectors, lanes, _, count, partial in strip_mine(
            length, tile.vectors, tile.lanes, has_masks
        ):
            step = Counts(float, compute=combine * rows * vectors)
            square = tile.lanes if not stage.kind and is_transposed(tile, rows, lanes) else 1
            shape = RegisterTile(
                along, tile.lanes, row_axis=row_axis, rows=square, has_masks=tile.has_masks
            )
            for kind, free, n in _instructions(stage.value, shape):
                copies = (max(rows, square) if row_axis in free else 1) * (
                    vectors if along in free else 1
                )
                step[kind] += n * copies
            tile_count = strips * ix.high(count)
            steps, latency = tile_count * inner, _LATENCY + combine if stage.kind else 1
            stores = (
                0 if stage.kind else rows * (vectors + (_PARTIAL_STORE_CYCLES if partial else 0))
            )
            # Short sums overlap one another, so they do not wait for their accumulators.
            waits = latency * inner / (inner + _OVERLAPPED_STEPS) if stage.kind else latency
            cycles = max(step["compute"] / _PORTS, step["load"] / _PORTS, stores, waits)
            counts["issue" if stage.kind else "map issue"] += steps * cycles
            counts["loads"] += steps * step["load"]
            counts["split"] += steps * step["split"] + tile_count * rows * vectors * split_stores
            counts["gather"] += steps * (step["gather"] + scatter * rows * vectors) * lanes
            has_window = len(stage.reduced) > 1 and tile.unroll >= extents[stage.reduced[-1]]
            innermost = stage.reduced[-2:] if has_window else stage.reduced[-1:]
            iterations = (
                prod(extents[axis] for axis in innermost if axis != along)
                if stage.kind and not is_folded
                else ix.high(count)
            )
            counts["loops"] += steps / max(iterations, 1)
            counts["branches"] += steps / (
                1 if rows * vectors < tile.rows * tile.vectors and not has_window else tile.unroll
            )
            live = rows * (tile.accumulators(rows) if is_folded else vectors) + vectors
            counts["spills"] += steps * max(live + _SPARE_REGISTERS - target.registers, 0)
            if stage.kind and not is_folded:  # Totals are stored, and loaded first if carried over.
                moves = rows * vectors * (2 if stage.initial else 1)
                counts["ends"] += tile_count * (_TILE_CYCLES + moves)
    return counts


class _Traffic:
    """The memory traffic of one access, over one run of its stage."""

    def __init__(self, stage: Stage, access: Access, extents: Mapping[Axis, int]) -> None:
        self.stage, self.buffer, self.extents, tile = stage, access.buffer, extents, stage.registers
        size, free = access.buffer.dtype.itemsize, ex.load(access).free
        self.spans = {tile.vector_axis: tile.lanes * tile.vectors, tile.row_axis: tile.rows}
        lengths = {**extents, **_inline_sum_axes(stage.value)}
        self.own = {axis: n for axis, n in lengths.items() if axis in free}
        self.access, self.nbytes = access, _elements(access, self.own) * size
        if (panel := self.buffer.panel) and self.buffer.scope == "weight":
            self.nbytes = round(self.nbytes * _whole_panels(access, self.own, panel))
        # Along an axis that it does not depend on, each register tile reads it again.
        others = [axis for axis in stage.axes if axis not in free]
        self.passes = {axis: -(-extents[axis] // self.spans.get(axis, 1)) for axis in others}
        self.run_bytes = max(_contiguous_run(access, self.own) * size, 1)
        self.jump_bytes = 0  # From one term of a sum to the next. A window's few stay in the cache.
        is_long_sum = stage.reduced and stage.reduced[-1].high >= tuning.MAX_WINDOW
        if is_long_sum and tile.vector_axis in stage.axes and self.buffer.scope != "local":
            self.jump_bytes = abs(stride(access, stage.reduced[-1]) or 0) * size
        is_matmul = stage.kind and tile.rows > 2 and prod(self.passes.values()) > 1
        self.far = "hidden" if is_matmul and self.run_bytes >= _STREAM_BYTES else "far"

    def count_rereads(self, counts: Counts, target: Target, overflows: bool) -> None:
        """What comes from L2 or beyond, because the operand does not stay in L1."""
        if self.nbytes <= target.near_cache / 2:
            return
        tile, widths = self.stage.registers, {a: self.spans.get(a, 1) for a in self.stage.axes}
        strip = _elements(self.access, {a: min(n, widths.get(a, n)) for a, n in self.own.items()})
        cached_axis = None  # If one register tile's part stays in L1, the innermost loop is free.
        if strip * self.buffer.dtype.itemsize <= target.near_cache * tuning.L1_SHARE:
            cached_axis = tile.row_axis if tile.rows_inside else tile.vector_axis
        passes = prod(n for axis, n in self.passes.items() if axis != cached_axis)
        # Rows that lie a power of two apart fall into few of the cache's sets, and so take more.
        aliasing = max((self.jump_bytes & -self.jump_bytes) / self.run_bytes, 1)
        # With lookahead, the next block of a weight is in the cache beside this one.
        is_doubled = tile.looks_ahead and self.buffer.scope == "weight"
        # Other buffers may evict it between stages, but not within one.
        is_evicted = self.nbytes * aliasing * (1 + is_doubled) > target.far_cache * _L2_SHARE
        misses = passes if is_evicted else int(overflows)
        counts[self.far if aliasing == 1 and not is_doubled else "far"] += self.nbytes * misses
        counts["near"] += self.nbytes * (passes - misses)

    def count_conflicts(self, counts: Counts) -> None:
        """Conflict misses: a contiguous sum needs a cache line in L1 for each row and tap."""
        stage, tile, size = self.stage, self.stage.registers, self.buffer.dtype.itemsize
        if tile.row_axis not in self.own or tile.vector_axis in self.own or not stage.reduced:
            return
        steps = {axis: abs(stride(self.access, axis) or 0) * size for axis in self.own}
        if steps.get(stage.reduced[0]) != size:
            return
        live = {
            a: self.spans.get(a, self.own[a])
            for a in (tile.row_axis, *stage.reduced[1:])
            if a in self.own
        }
        sets = _WAY_BYTES // max(gcd(_WAY_BYTES, *(steps[axis] for axis in live)), _LINE_BYTES)
        if _elements(self.access, live) > _WAYS * sets:
            counts["conflicts"] += prod(self.extents.values()) / (tile.lanes * tile.vectors)

    def count_first_read(self, counts: Counts, target: Target, is_cold: bool) -> None:
        """Bringing in a buffer from outside the tile: from main memory if it `is_cold`."""
        stage, tile, panel = self.stage, self.stage.registers, self.buffer.panel
        runs, width = self.nbytes / self.run_bytes, self.spans[tile.vector_axis]
        is_shared = len(ex.load(self.access).free) == len(self.own)  # Every tile reads the same.
        share = _L2_SHARE if is_shared else _INTERMEDIATE_SHARE * target.workers
        # Other kernels have run since a weight was last read.
        is_recent = is_shared or self.buffer.scope == "data"
        fits_l2 = self.buffer.nbytes <= target.far_cache * share
        if self.access == stage.target:
            counts["kept" if fits_l2 else "written"] += self.nbytes
        elif fits_l2 and is_recent and not is_cold:
            counts["resident"] += self.nbytes
        else:
            counts[self.far] += self.nbytes
        counts["runs"] += runs
        if self.jump_bytes >= _STREAM_BYTES:
            steps = prod(self.extents.values()) / (tile.lanes * tile.vectors * tile.rows)
            counts["strided"] += steps * (1 if self.jump_bytes % _ALIASING_BYTES else _ALIASED_STEP)
        if is_cold:
            streams = min(max(width // panel.width, 1), _MAX_STREAMS) if panel else 1
            awaited = (self.nbytes - min(self.nbytes, tile.prefetch) / 2) / streams
            if panel and tile.weight_prefetch:
                awaited = self.nbytes / _MAX_STREAMS * _stream_penalty(self.access, tile, target)
            awaited *= _AWAITED_WITH_LOOKAHEAD if tile.looks_ahead else 1
            if panel and ex.loaded_values(self.access.at) and tile.row_axis in self.passes:
                awaited *= _AWAITED_WHEN_GATHERED
            wider = (a for a in stage.axes if a == tile.vector_axis and self.own.get(a, 0) > width)
            is_piecewise = stage.reduced and not panel and any(wider)
            counts["cold"] += self.nbytes
            counts["one stream"] += awaited * _PIECEWISE_PENALTY if is_piecewise else awaited
            restarts = streams if tile.spread else runs
            counts["restarts"] += 0 if tile.prefetch or tile.looks_ahead else restarts


def _stream_penalty(access: Access, tile: RegisterTile, target: Target) -> float:
    """The stalls for a prefetched weight, relative to those with the ideal number of streams."""
    streams = tiles.panel_streams(access, tile)
    mismatch = max(streams / target.streams, target.streams / streams)
    if not tile.non_temporal:
        return mismatch
    return mismatch * (_FAST_NON_TEMPORAL if target.has_fast_non_temporal else _SLOW_NON_TEMPORAL)


def _elements(access: Access, extents: Mapping[Axis, int]) -> int:
    """How many distinct elements an access touches over these extents, where windows overlap."""
    total = prod(extents.values())
    for position in access.at:
        terms = [
            (extents[a], abs(n))
            for a, n in ix.parts(position)[0]
            if isinstance(a, Axis) and a in extents
        ]
        if len(terms) > 1 and total:
            points = prod(length for length, _ in terms)
            total = total // points * min(points, 1 + sum((n - 1) * step for n, step in terms))
    return total


def _whole_panels(access: Access, extents: Mapping[Axis, int], panel: Panel) -> float:
    """A tile that starts within a panel fetches all of it. This is the ratio to what it needs."""
    terms, width = ix.parts(access.at[panel.axis])[0], panel.width
    length = prod(n for axis, n in extents.items() if axis in dict(terms))
    is_cut = any(step % width for atom, step in terms if atom not in extents)
    return 1 + width / 2 / length if is_cut and length >= width else 1


def _contiguous_run(access: Access, extents: Mapping[Axis, int]) -> int:
    """How many of the elements that a stage touches are adjacent in memory."""
    if panel := access.buffer.panel:
        if panel.stacked:
            picking = {var for i in access.at[: panel.stacked] for var in ix.free(i)}
            return prod(n for axis, n in extents.items() if axis not in picking)
        across = ix.free(access.at[panel.axis])
        return panel.width * prod(n for axis, n in extents.items() if axis not in across)
    run = 1
    for step, extent in sorted((abs(stride(access, a) or 0), n) for a, n in extents.items()):
        if extent > 1 and step <= max(run, tiles.MAX_SHUFFLED_STRIDE):
            run += step * (extent - 1)
    return run
