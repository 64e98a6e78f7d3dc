"""A GPU's cost features: counts of what a tile program asks of the busiest multiprocessor.

The cost model predicts a time as the sum of each feature times a weight. It starts from the
weights in `PRIOR`, and fits them to what the autotuner measures.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import prod

from lumora.backends.gpu import layouts, tensor_cores
from lumora.backends.gpu.hardware import LINE_BYTES, THREADS, VECTOR_BYTES, WARP
from lumora.backends.gpu.program import GpuProgram
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.tiles import Stage, accessed_axes, first_tile_value, loads, stages, stride
from lumora.graph import index as ix

# Nanoseconds for one of each, fitted to 1,000 timings of 66 kernels on an H100.
PRIOR = {
    "waves": 1200.0,  # Running a kernel at all: its counters, and its step of the plan.
    "tiles": 170.0,  # Finding a tile, and starting it.
    "transfers": 140.0,  # Receiving a bulk copy, and releasing it.
    "alone": 1100.0,  # Only one block fits a multiprocessor, which slows a whole megakernel.
    "cold": 0.00021,  # A byte from device memory, at the rate of the whole device.
    "fetched": 0.0042,  # A byte that one multiprocessor loads from L2.
    "copied": 0.0018,  # The same byte, if it is copied asynchronously.
    "produced": 0.013,  # A byte that a producer warp copies, unless computation hides the copy.
    "issue": 0.51,  # An instruction in each of a block's warps.
    "wavefronts": 0.39,  # A line read from shared memory or L1.
    "tensor": 4.5e-05,  # An operation of the tensor cores, at their best rate.
    "products": 5.8,  # A warpgroup instruction (`wgmma`).
    "spills": 0.6,  # An instruction of a kernel that is short of registers.
    # An instruction-cache miss after other kernels have run. Timing one kernel cannot show it, so
    # this weight comes from timelines of a whole model.
    "code": 2.0,
    # The rest are latencies, which the blocks on one multiprocessor wait out together.
    "trips": 160.0,  # A round trip to memory that nothing hides.
    "barriers": 22.0,
    "stages": 8.9,
    "shuffles": 9.9,  # A step of a butterfly reduction.
    "chain": 0.64,  # A term that is added to the same total as the one before.
    "drains": 56.0,  # A product on tensor cores that is awaited at once.
}
# The instructions that an operation takes. Any other takes one.
_INSTRUCTIONS = {"exp2": 4, "log2": 25, "sin": 30, "div": 10, "sqrt": 8, "mod": 40, "bitcast": 0}
_LATENCIES = ("trips", "barriers", "stages", "shuffles", "chain", "drains")
_STAGE_INSTRUCTIONS = 8  # To set a stage up.
_SHUFFLE_INSTRUCTIONS = 4  # For each result, in a step of a butterfly reduction.
_ACCESS_INSTRUCTIONS = 2  # An address, and the load or store itself.
_MIN_FETCH_BYTES = 64  # L2 fetches two sectors at a time.
_L2_BYTES = 40 << 20  # Operands larger than this are priced as coming from device memory.
_HIDDEN_SHARE = 0.9  # The share of a copy's time that is saved when computation overlaps it.
_WARP_MMA_RATE = 0.6  # The throughput of `mma.sync`, as a share of `wgmma`'s.
_CACHED_INSTRUCTIONS = 1800  # In a multiprocessor's 32 KiB, less a margin for those not counted.
_PRODUCER_REGISTERS = 32  # The registers that each worker gives up to a producer warp.
_REGISTERS = 256  # Per thread, if a block has a multiprocessor to itself.
_BASE_REGISTERS = 72  # What any kernel uses, on top of the policy's estimate.
_SPILL_STEP = 32  # Each time that this many more are spilled, the penalty is paid again.
_VECTORS_IN_FLIGHT = 32  # No more fit in a lone block's registers at once.
_RING_STALL = 0.25  # The share of a round trip to memory that double buffering does not hide.
_ASYNCHRONOUS_STALL = 0.5  # The same, for an asynchronous copy with a single buffer.


def features(program: GpuProgram, sizes: ix.Sizes, cold: bool) -> Mapping[str, float]:
    """`cold` says that weights come from device memory. States are priced as any other input."""
    tiles = prod(first_tile_value(count, sizes) for _, count in program.grid)
    # The blocks on one multiprocessor share its throughput, but their waits overlap. Tiles are
    # dealt to blocks, so two may share a multiprocessor while another has none.
    rounds = -(-tiles // (program.multiprocessors * program.resident))
    busiest = min(rounds * program.resident, tiles)
    total = defaultdict[str, float](float, waves=1, tiles=rounds)
    total["alone"] = program.resident == 1 and not program.transfers
    weight_bytes: dict[Access, float] = {}
    # The instructions in the body of a ping-pong loop, and the total that the loop issues.
    ping_pong_code = ping_pong_issued = 0.0
    for stage, loops in stages(program.fast_path):
        times = prod(first_tile_value(loop.count, sizes) for loop in loops)
        extents = {a: first_tile_value(a.extent, sizes) for a in stage.axes + stage.reduced}
        if stage.target.buffer in program.transfers:
            nbytes = _nbytes(stage.target, extents)
            counts: dict[str, float] = {"transfers": 1, "produced": nbytes}
        else:
            counts = _StageCost(program, stage, extents).count()
        if loops and not stage.kind and "trips" in counts:
            # Iterations that read small adjacent pieces, such as residuals, share one fetch.
            read = (x for x in stage.accesses if x != stage.target and x.buffer.scope != "local")
            share = max((_nbytes(x, extents) for x in read), default=0) / _MIN_FETCH_BYTES
            counts["trips"] *= min(max(share, 1 / max(times, 1)), 1)
        total["code"] += cold * counts.pop("code", 0)
        if program.ping_pong and loops and loops[-1].block == program.ping_pong.block:
            ping_pong_code += counts.get("issue", 0)
            ping_pong_issued += counts.get("issue", 0) * times * busiest
        for name, amount in counts.items():
            total[name] += amount * times * (rounds if name in _LATENCIES else busiest)
        for access in (x for x in stage.accesses if cold and x.buffer.scope == "weight"):
            weight_bytes[access] = min(
                _nbytes(access, extents) * times * tiles, access.buffer.nbytes
            )
    # One group's products hide half of the other's instructions. But the groups are at different
    # places in the loop, so if it does not fit in the cache, each must fetch it.
    total["issue"] += ping_pong_issued * (0.05 if ping_pong_code > _CACHED_INSTRUCTIONS else -0.5)
    data_bytes = sum(x.nbytes for x in program.buffers if x.scope == "data" and _is_static(x))
    total["cold"] = sum(weight_bytes.values()) + data_bytes * (data_bytes > _L2_BYTES)
    spilled = program.registers + _BASE_REGISTERS - _REGISTERS // program.resident
    spilled += _PRODUCER_REGISTERS if program.transfers else 0
    if spilled > 0:  # Totals that do not fit in registers also stop tensor cores from overlapping.
        stalled = total["issue"] + total["tensor"] * PRIOR["tensor"] / PRIOR["issue"]
        total["spills"] = stalled * (1 + spilled / _SPILL_STEP)
    sources = {x.source for x in program.transfers.values()}
    streamed = sum(nbytes for x, nbytes in weight_bytes.items() if x.buffer in sources)
    _hide_behind_work(total, {"produced": total["produced"], "cold": streamed})
    return total


def _hide_behind_work(total: dict[str, float], copies: Mapping[str, float]) -> None:
    """A producer copies while the workers compute, so only what takes longer counts in full."""
    work = sum(PRIOR[name] * n for name, n in total.items() if name not in (*copies, "waves"))
    for name, nbytes in copies.items():
        total[name] -= _HIDDEN_SHARE * min(nbytes, work / PRIOR[name])


def _is_static(buffer: Buffer) -> bool:
    return all(isinstance(size, int) for size in buffer.shape)


def _nbytes(access: Access, extents: Mapping[ex.Axis, int]) -> int:
    free = ex.load(access).free
    return prod(n for axis, n in extents.items() if axis in free) * access.buffer.dtype.itemsize


class _StageCost:
    """Counts the features of one run of a stage, by one thread block."""

    def __init__(self, program: GpuProgram, stage: Stage, extents: Mapping[ex.Axis, int]) -> None:
        self.program, self.stage, self.extents = program, stage, extents
        self.warps = program.threads // WARP
        self.layout = layout = program.layouts[stage]
        self.counts = defaultdict[str, float](float, issue=_STAGE_INSTRUCTIONS, stages=1)
        self.sources = {program.stored(x.buffer).scope for x in stage.accesses if x != stage.target}
        # Reduced axes are loops, unless they index registers and so are unrolled in full.
        self.looped = () if "register" in self.sources else stage.reduced
        self.per_thread = {axis: layout.per_thread([axis]) for axis in extents}
        for axis in self.looped:
            self.per_thread[axis] = ix.high(layout.vectors_within(axis, extents[axis], 1))

    def count(self) -> dict[str, float]:
        stage, counts = self.stage, self.counts
        self._count_access(stage.target)
        if stage.name in self.program.matmuls:
            self._count_matmul(self.program.matmuls[stage.name])
            return counts
        for x in ex.walk([stage.value]):
            if x.op == "load":
                self._count_access(x.attr)
            elif x.free:
                counts["issue"] += self._evaluations(x.free) * _INSTRUCTIONS.get(x.op, 1)
        if stage.kind and stage.value.op != "mul":  # A product's addition is fused.
            counts["issue"] += prod(self.per_thread.values())
        repeated = counts["issue"] * (1 - 1 / self._iterations())
        results = self.layout.per_thread(stage.axes)
        lanes, warps = self.program.reduction_masks(stage)
        counts["shuffles"] += lanes.bit_count()
        counts["chain"] += prod(self.per_thread[axis] for axis in stage.reduced)
        counts["issue"] += _SHUFFLE_INSTRUCTIONS * results * lanes.bit_count()
        if warps:
            counts["issue"] += _ACCESS_INSTRUCTIONS * results * 2 ** warps.bit_count()
            counts["barriers"] += 2
        if self.sources - {"register", "shared", "swizzled"}:
            counts["trips"] += self._round_trips()
        counts["code"] = counts["issue"] - repeated
        return counts

    def _evaluations(self, free: frozenset[ix.Var]) -> int:
        """How often a thread computes a value. Unrolled axes that it ignores add no repeats."""
        rolled = self.stage.axes if layouts.is_rolled(self.stage, self.layout) else ()
        return prod(n for axis, n in self.per_thread.items() if axis in free or axis in rolled)

    def _iterations(self) -> int:
        """The trip count of the loop over the reduced axes, after unrolling."""
        vectors = (max(self.per_thread[a] // self.layout.lanes_along(a), 1) for a in self.looped)
        return -(-prod(vectors) // self.layout.unroll)

    def _round_trips(self) -> float:
        stage, layout = self.stage, self.layout
        if ring := self.program.rings.get(stage.target.buffer):
            return _RING_STALL / (ring.depth - 1) ** 2
        vectors = {a: max(n // layout.lanes_along(a), 1) for a, n in self.per_thread.items()}
        if layouts.is_rolled(stage, layout):
            return prod(vectors.values()) / layout.unroll
        loaded = max(self._evaluations(ex.load(x).free) for x in stage.accesses) / layout.lanes
        trips = max(self._iterations(), loaded / (_VECTORS_IN_FLIGHT // self.program.resident), 1)
        return trips * _ASYNCHRONOUS_STALL if stage in self.program.asynchronous else trips

    def _coalescing(self, access: Access) -> tuple[int, int]:
        """What one warp's request touches: the elements in a contiguous piece, and the pieces."""
        layout, length, pieces = self.layout, 1, 1
        for axis in layouts.by_stride(access, [*accessed_axes(access) & layout.digits.keys()]):
            is_contiguous = stride(access, axis) == length
            for i, (size, thread_stride) in enumerate(layout.digits[axis]):
                is_vector = i == 0 and not thread_stride and axis == layout.vector_axis
                threads = min(size, max(WARP // thread_stride, 1)) if thread_stride else 1
                if is_contiguous:
                    length *= layout.lanes if is_vector else threads
                else:
                    pieces *= threads
                is_contiguous &= is_vector or thread_stride > 0  # A loop's digit leaves gaps.
        return length, pieces

    def _count_access(self, access: Access) -> None:
        scope, layout, counts = self.program.stored(access.buffer).scope, self.layout, self.counts
        if scope == "register":
            return
        free, size = ex.load(access).free, access.buffer.dtype.itemsize
        length, pieces = self._coalescing(access)
        is_vector = layout.vector_axis in free and stride(access, layout.vector_axis) == 1
        lanes = min(layout.lanes, VECTOR_BYTES // size) if is_vector else 1
        requests = self._evaluations(free) / lanes
        counts["issue"] += _ACCESS_INSTRUCTIONS * requests
        if scope in ("shared", "swizzled"):
            # A transfer's rows have no padding, so short pieces of them share banks.
            is_conflicted = access.buffer in self.program.transfers and length * size < LINE_BYTES
            lines = pieces if is_conflicted else length * pieces * size / LINE_BYTES
            counts["wavefronts"] += self.warps * requests * max(lines, 1)
            counts["barriers"] += 1 if access == self.stage.target else 0
            return
        counts["wavefronts"] += self.warps * requests * pieces * max(length * size / LINE_BYTES, 1)
        rows = (n for a, n in self.extents.items() if a in free and stride(access, a) == 1)
        waste = max(_MIN_FETCH_BYTES / max(max(rows, default=1) * size, 1), 1)
        is_pipelined = self.stage.target.buffer in self.program.rings
        counts["copied" if is_pipelined else "fetched"] += _nbytes(access, self.extents) * waste

    def _count_matmul(self, matmul: tensor_cores.TensorCoreMatmul) -> None:
        mma, (left, _, rows, columns, depth), layout, _ = matmul
        counts, totals = self.counts, layout.per_thread([rows, columns])
        operations = 2 * self.program.threads * totals * layout.span(depth)
        # With fewer warps, tensor cores stand idle whenever those warps load or wait.
        rate = (_WARP_MMA_RATE if mma.warps == 1 else 1) * (self.program.threads / THREADS) ** 0.5
        counts["tensor"] += operations / rate
        if mma.warps > 1:
            bands = layout.per_thread([rows]) // 2
            counts["products"] += bands * layout.span(depth) / tensor_cores.MMA_SIZE
        # A warp has 8 rows and 4 columns for each of a thread's. A group shares its columns.
        # Its instruction reads them again for each band of rows.
        height, width = layout.per_thread([rows]), layout.per_thread([columns])
        column_reads = 1 if mma.warps == 1 else height / 2 / mma.warps
        lines = 8 * height * (left.op == "load") + 4 * width * column_reads
        wavefronts = self.warps * lines * layout.span(depth) * left.dtype.itemsize / LINE_BYTES
        counts["wavefronts"] += wavefronts if mma.warps == 1 else wavefronts / 2
        if self.stage.initial is not ex.load(self.stage.target):
            counts["issue"] += totals * bool(self.stage.initial or mma.warps == 1)
            counts["drains"] += 1
        if left.op != "load":
            counts["issue"] += layout.per_thread([rows, depth])
        for load in (x for x in loads(left) if x.attr.buffer not in self.program.padded):
            self._count_access(load.attr)
