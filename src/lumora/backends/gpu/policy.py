"""What a GPU prefers: tile sizes, block sizes, shared memory, threads and tensor-core shapes.

`compiler/policy/interface.py` documents the questions that every device is asked, and `tuning.py`
explains each number. The passes in this folder ask the others. No answer can make a kernel wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

from lumora.backends.gpu import tuning
from lumora.backends.gpu.hardware import THREADS, Gpu
from lumora.backends.gpu.layouts import Layouts, ThreadLayout, power_below, results_at_once
from lumora.backends.gpu.tensor_cores import SWIZZLE_WIDTH, TensorCoreMatmul, half_factors
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import Axes, Axis, Expr, volume
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import RegisterTile, Stage, loads, reuse
from lumora.compiler.policy.interface import LoopNest, Policy


@dataclass(frozen=True)
class GpuPolicy(Policy):
    gpu: Gpu
    is_chained: bool = False  # Whether one reduction feeds another, as attention's products do.
    has_tensor_cores: bool = False  # Whether a matrix product has half-precision factors.
    scattered: Axis | None = None  # An axis of which a tile must have only one position.

    def for_region(self, region: Region) -> "GpuPolicy":
        inner = ex.reductions(x.args[0] for x in ex.reductions(region.values))
        has_halves = any(
            half_factors(x.args[0])
            for x in region.exprs
            if x.op == "sum" and self.matmul_axes(x.args[0], [*ex.axes_of(x)], x.attr)
        )
        own = max(int(region.share * self.gpu.multiprocessors), 1)
        return replace(
            self,
            target=replace(self.target, workers=tuning.BLOCKS_PER_MULTIPROCESSOR * own),
            gpu=replace(self.gpu, multiprocessors=own),
            is_chained=bool(inner),
            has_tensor_cores=has_halves,
        )

    def shares_device(self) -> bool:
        return self.gpu.overlaps_kernels

    def store_by_row_options(self, results: int) -> Sequence[bool]:
        """Whether an epilogue with `results` per thread stores each row before loading more."""
        if results <= tuning.MAX_RESULTS_BEFORE_STORING // 2:
            return [False]  # They take too few registers for the order to matter.
        return [True, False] if results > tuning.MAX_RESULTS_BEFORE_STORING else [False, True]

    def unmask_options(self, value: Expr) -> Sequence[bool]:
        is_short = len(ex.walk([value])) <= tuning.MAX_OPERATIONS_TO_UNMASK
        return [is_short, not is_short]

    def parallel_scatter_options(self) -> Sequence[bool]:
        return [False, True]

    def producer_options(self, region: Region) -> Sequence[bool]:
        """A producer warp is tried for tensor cores, and for weights that are read once."""

        def gains(total: Expr) -> bool:
            body = total.args[0]
            if self.matmul_axes(body, [*ex.axes_of(total)], total.attr):
                return bool(half_factors(body))
            weights = (x for x in loads(body) if x.attr.buffer.scope == "weight" and not x.parts)
            return any(
                volume(ex.axes_of(x)) * x.dtype.itemsize >= self.min_streamed_bytes for x in weights
            )

        sums = (x for x in region.exprs if x.op == "sum")
        return [True, False] if self.gpu.bulk_copies and any(map(gains, sums)) else [False]

    @property
    def min_streamed_bytes(self) -> int:
        return tuning.MIN_STREAMED_BYTES * self.gpu.multiprocessors

    def streams(self, share_read: float, nbytes: int) -> bool:
        """Whether a producer copies a box of weights, of which a stage reads this share."""
        return share_read >= tuning.MIN_STREAMED_SHARE and nbytes <= tuning.MAX_TRANSFER_BYTES

    def stream_options(self) -> Sequence[bool]:
        return [True, False]

    def tiles_each(
        self, grid: Sequence[int], has_common_work: bool, has_producer: bool
    ) -> Sequence[int]:
        """How many neighbours along the grid's last axis one thread block takes at a time."""
        # The counts that give each multiprocessor one thread block, or two.
        one, two = (
            -(-grid[-1] // max(blocks // max(prod(grid[:-1]), 1), 1))
            for blocks in (self.gpu.multiprocessors, self.target.workers)
        )
        if prod(grid[:-1]) > self.gpu.multiprocessors:
            return [1]
        if has_producer and not self.has_tensor_cores:
            return [one, 1, 2 * one]
        return [1, two, one] if has_common_work else [1]

    def keep_options(self, stage: Stage) -> Sequence[bool]:
        """Whether a reduction keeps in registers what a loop's tiles have in common."""
        is_matmul = self.matmul_axes(stage.value, stage.axes, stage.reduced)
        return [False] if is_matmul else [True, False]

    def ping_pong_options(self) -> Sequence[bool]:
        return [True, False]

    def tile_sizes(self, region: Region, axis: Axis, inner_points: int) -> Sequence[int]:
        """By default a matrix product has square tiles, and other work is shared out evenly."""
        if axis == self.scattered:
            return [1]
        reductions = [x for x in region.exprs if x.op in ex.REDUCTIONS]
        work = {x: volume({*ex.axes_of(x), *x.attr}) for x in reductions}
        results, points = volume(region.axes), max([volume(region.axes), *work.values()])
        # An inner product, such as attention's scores, has a reduced axis as one of its sides.
        axes = [*dict.fromkeys([*region.axes, *(a for x in reductions for a in x.attr)])]
        pairs = (
            self.matmul_axes(x.args[0], [a for a in axes if a in x.free], x.attr)
            for x in work
            if x.op == "sum"
        )
        sides = max(pairs, key=volume, default=())
        if any(axis not in x.free and tuning.MAJOR_WORK_DIVISOR * work[x] >= points for x in work):
            default = axis.high + 1
        elif axis in sides:
            min_tiles = self.gpu.multiprocessors * tuning.MIN_LARGE_TILE_SHARE
            is_large = results >= tuning.LARGE_TILE**2 * min_tiles
            # Each warp of a warpgroup takes 16 rows, so a shorter tile would be padded.
            has_warpgroups = any(x.warps > 1 for x in self.gpu.mmas)
            is_tall = self.has_tensor_cores and axis == sides[0] and has_warpgroups
            default = tuning.LARGE_TILE if is_large or is_tall else tuning.SMALL_TILE
        elif sides:
            default = 1
        else:
            share = min(
                max(points // self.target.workers, tuning.MIN_TILE_POINTS), tuning.MAX_TILE_POINTS
            )
            # The largest power of two that gives a tile less than twice its share of the points.
            default = power_below((2 * share * results // points - 1) // inner_points)
        return [default, *tuning.SIZES]

    def block_sizes(self, group: Sequence[Expr]) -> Sequence[int]:
        (axis, *rest), tile_axes = group[0].attr, ex.axes_of(*group)
        default = tuning.MAX_TILE_POINTS // volume(rest)
        if inner := ex.reductions(x.args[0] for x in group):
            results = volume(ex.axes_of(*inner) & tile_axes)
            limit = THREADS if results < tuning.FEW_INNER_RESULTS else tuning.NESTED_BLOCK_SIZE
            default = min(default // results, limit)
        elif any(self.matmul_axes(x.args[0], [*tile_axes], x.attr) for x in group):
            has_mma = self.gpu.mmas and any(half_factors(x.args[0]) for x in group)
            default = (SWIZZLE_WIDTH if has_mma else tuning.MATMUL_BLOCK_SIZE) // volume(rest)
            if self.is_chained and axis.high < tuning.MAX_CHAINED_DEPTH:
                default = tuning.MAX_CHAINED_DEPTH
        return [power_below(default), *tuning.SIZES]

    def copy_options(self, x: Expr, nest: LoopNest, registers: RegisterTile) -> Sequence[bool]:
        """Shared memory is for what several threads would each load or compute."""
        parts = ex.walk([x], into=lambda x: x.op != "load")
        load_count = sum(part.op == "load" for part in parts)
        # A few operations on one load are recomputed, so that the load itself is what is copied.
        # That copy stays narrow, and can be asynchronous.
        is_cheap = (
            x.op != "load" and load_count == 1 and len(parts) <= self.tuning.unshared_operations
        )
        is_shared = reuse(x, nest.axes) > 1 and not x.free.isdisjoint(nest.reduced)
        if is_cheap or not load_count or not is_shared:
            return []
        nbytes = volume(ex.axes_of(x)) * x.dtype.itemsize
        if nbytes > self.gpu.shared_bytes // tuning.STAGED_OPERANDS:
            return [False]
        default = x.op != "load" or bool(self.matmul_axes(nest.value, nest.axes, nest.reduced))
        return [default, not default]

    def matmul_axes(self, body: Expr, axes: Axes, reduced: Axes) -> tuple[Axis, ...]:
        """The rows and columns, if a reduction is best mapped to threads as a matrix product.

        They are two long axes, each of which is missing from an operand that has the other.
        """
        operands = [x for x in loads(body) if not x.free.isdisjoint(reduced)]
        long = [axis for axis in axes if axis.high + 1 >= tuning.MIN_MATMUL_SIDE]

        def has_only(one: Axis, other: Axis) -> bool:
            return any(one in x.free and other not in x.free for x in operands)

        pairs = [(a, b) for a, b in combinations(long, 2) if has_only(a, b) and has_only(b, a)]
        return max(reversed(pairs), key=volume, default=())

    def matmul_limits(self, stage: Stage, vector_axis: Axis, columns: Axis) -> tuple[int, int]:
        """The most threads along each side of a matrix product, and the most lanes in a vector."""
        is_float = stage.value.dtype.kind == "f"
        lanes = tuning.MATMUL_FLOAT_LANES if is_float else tuning.MATMUL_INTEGER_LANES
        threads = tuning.MATMUL_THREADS if vector_axis == columns else 1
        return tuning.MATMUL_THREADS, min((vector_axis.high + 1) // threads, lanes)

    def matmul_unrolls(self, has_vectors_along_depth: bool) -> Sequence[int]:
        return tuning.VECTOR_MATMUL_UNROLLS if has_vectors_along_depth else tuning.MATMUL_UNROLLS

    def reduction_threads(self, results: int) -> Sequence[int]:
        """How many threads share a contiguous reduced axis, in a stage with that many results."""
        default = max(power_below(THREADS // results), tuning.MIN_REDUCTION_THREADS)
        return [default, *(n for n in tuning.SIZES if n <= THREADS)]

    def reduction_unrolls(self, loads_per_step: int, terms_per_step: int) -> Sequence[int]:
        most = max(tuning.MAX_UNROLLED_TERMS // terms_per_step, 1)
        default = max(tuning.LOADS_IN_FLIGHT // loads_per_step, 1)
        return [min(n, most) for n in (default, *tuning.UNROLL_FACTORS)]

    def tensor_core_options(self, legal: list[TensorCoreMatmul]) -> list[TensorCoreMatmul]:
        """The device's best instruction first, then the least padding, then the fewest loads."""
        costs = {}
        for i, (mma, (_, _, rows, columns, depth), layout, _) in enumerate(legal):
            max_rows = tuning.MAX_MMA_PADDING * (rows.high + 1)
            is_mostly_padding = mma.warps > 1 and layout.span(rows) > max_rows
            if depth.high + 1 >= tuning.MIN_MMA_DEPTH and not is_mostly_padding:
                height, width = layout.per_thread([rows]), layout.per_thread([columns])
                reads = tuning.MMA_ROW_READS * height + width
                # Results pass to another product in registers only if each warp has whole rows,
                # and those layouts come first in `legal`.
                reads = 0 if self.is_chained or mma.warps > 1 else reads
                costs[i] = self.gpu.mmas.index(mma), layout.per_thread([rows, columns]), reads
        return [legal[i] for i in sorted(costs, key=lambda i: costs[i])]

    def pipeline_depths(self) -> Sequence[int]:
        """How many blocks of a loop's operands are in shared memory at once."""
        return tuning.PIPELINE_DEPTHS

    def resident_blocks(self, registers: int) -> Sequence[int]:
        """How many thread blocks share a multiprocessor, if a thread needs about `registers`."""
        most = tuning.BLOCKS_PER_MULTIPROCESSOR
        return [1, most] if registers > tuning.MAX_SHARING_REGISTERS else [most, 1]

    def estimate_registers(
        self, layouts: Layouts, in_registers: set[Buffer], mma: set[str], kept: Sequence[Buffer]
    ) -> int:
        """The registers for a thread's accumulators, plus those for one stage's operands.

        `mma` names the stages that run on tensor cores.
        """
        # What multiplies the `kept` operands is loaded ahead, and is about half their size.
        lasting = sum(-(-buffer.nbytes // 4) for buffer in kept)
        temporary = lasting // 2
        # A copy of gathered rows keeps their addresses while the products run.
        copies = (x for x in layouts if mma and not x.kind and x.value.op == "load")
        lasting += tuning.GATHER_REGISTERS * sum(bool(x.value.parts) for x in copies)
        for stage, layout in ((x, layout) for x, layout in layouts.items() if x.kind):
            totals = results_at_once(stage, layout) * -(-stage.target.buffer.dtype.itemsize // 4)
            operands = self._operand_registers(stage, layout, stage.name in mma)
            operands = int(min(operands, tuning.MAX_OPERAND_REGISTERS) * tuning.OPERAND_OVERHEAD)
            if stage.target.buffer in in_registers:
                lasting, temporary = lasting + totals, max(temporary, operands)
            else:
                temporary = max(temporary, operands + totals)
        return lasting + temporary

    def _operand_registers(self, stage: Stage, layout: ThreadLayout, is_mma: bool) -> int:
        sides = () if is_mma else self.matmul_axes(stage.value, stage.axes, stage.reduced)
        depth = layout.unroll * (layout.lanes if layout.vector_axis in stage.reduced else 1)
        registers = depth * sum(layout.per_thread([axis]) for axis in sides)
        if is_mma and all(x.warps == 1 for x in self.gpu.mmas):
            registers += tuning.FRAGMENT_REGISTERS
        if not (sides or is_mma) and len([a for a in stage.axes if a.high]) > 1:
            # Without a register tile's reuse, each of a thread's points has loads of its own.
            unstaged = (x for x in loads(stage.value) if x.attr.buffer.scope == "data")
            points = (layout.per_thread(ex.axes_of(x) & {*stage.axes}) for x in unstaged)
            registers += depth * sum(n for n in points if n > 1)
        if any(access.buffer.scope != "local" for access in stage.accesses):
            ragged = (axis for axis in stage.axes if not isinstance(axis.extent, int))
            registers += tuning.ADDRESS_REGISTERS * layout.per_thread(ragged)
        # Each gathered row has its own address too, and all its vectors are requested at once.
        indices = {*ex.loaded_values(tuple(i for access in stage.accesses for i in access.at))}
        rows = sum(layout.per_thread(ex.axes_of(x) & {*stage.axes}) for x in indices)
        return registers + rows * (tuning.ADDRESS_REGISTERS + layout.lanes * layout.unroll)
