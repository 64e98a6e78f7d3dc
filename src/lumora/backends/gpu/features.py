"""What a block's program asks of the busiest multiprocessor, counted from its stages."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import TypeAlias

from lumora.backends.gpu.hardware import LINE_BYTES, THREADS, WARP, WARPS, Gpu
from lumora.backends.gpu.layouts import Layout
from lumora.backends.gpu.program import BlockProgram, is_rolled
from lumora.backends.gpu.tensor_cores import Product
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis
from lumora.compiler.ir.tiles import Stage, stages, stride
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

Features: TypeAlias = defaultdict[str, float]
# Nanoseconds for one of each on an H100, before anything has been measured.
PRIOR = {
    "waves": 1500.0,  # A run: its counters, and its step of the plan.
    "alone": 3000.0,  # One block to a multiprocessor: in a megakernel, so it is for every kernel.
    "cold": 0.0003,  # A byte from the device's memory, at the rate of the whole device.
    "fetched": 0.012,  # A byte that one multiprocessor takes from the shared cache,
    "copied": 0.005,  # or that arrives while it works.
    "issue": 1.0,  # An instruction in each of a block's warps.
    "wavefronts": 0.4,  # A line read from shared memory or the nearest cache.
    "tensor": 0.00014,  # An operation of the tensor cores, at their best rate.
    "trips": 500.0,  # A wait for memory that nothing hides.
    "barriers": 30.0,
    "spills": 0.5,  # An instruction of a kernel that is short of registers.
}
_INSTRUCTIONS = {"exp2": 4, "log2": 25, "sin": 30, "div": 10, "sqrt": 8, "mod": 40, "bitcast": 0}
_SECTOR = 32
_WARP_MMA_RATE = 0.6  # Of the best, on a device that has both kinds.


def features(program: BlockProgram, sizes: Mapping[Var, int], gpu: Gpu, cold: bool) -> Features:
    def first(x: Index) -> int:
        return x if isinstance(x, int) else max(ix.evaluate(x, lambda var: sizes.get(var, 0)), 0)

    tiles = prod(first(count) for _, count in program.grid)
    busiest = -(-tiles // gpu.multiprocessors)
    # The blocks of one multiprocessor share its rates, but they wait side by side.
    rounds = -(-busiest // program.resident)
    total: Features = defaultdict(float, waves=1, alone=program.resident == 1)
    touched: dict[Access, float] = {}
    for stage, sweeps in stages(program.usual):
        times = prod(first(sweep.count) for sweep in sweeps)
        count = _Count(program, stage, {a: first(a.extent) for a in stage.axes + stage.reduced})
        for name, amount in count.everything().items():
            total[name] += amount * times * (rounds if name in ("trips", "barriers") else busiest)
        for access in stage.accesses if cold else ():
            if access.buffer.scope == "weight":  # A state is priced only as it is fetched.
                touched[access] = min(count.nbytes(access) * times * tiles, access.buffer.nbytes)
    total["cold"] = sum(touched.values())
    spilled = max(program.registers + 56 - 256 // program.resident, 0)
    total["spills"] = total["issue"] * (bool(spilled) + spilled / 32)
    return total


class _Count:
    def __init__(self, program: BlockProgram, stage: Stage, extents: Mapping[Axis, int]) -> None:
        self.program, self.stage, self.extents = program, stage, extents
        self.layout: Layout = program.layouts[stage]
        self.counted: Features = defaultdict(float)
        self.turns = {axis: self.layout.held([axis]) for axis in extents}
        self.sources = {self.scope(access) for access in stage.accesses if access != stage.target}
        self.is_looped = "register" not in self.sources
        for axis in stage.reduced if self.is_looped else ():
            self.turns[axis] = ix.high(self.layout.vectors_within(axis, extents[axis], 1))

    def scope(self, access: Access) -> str:
        return self.program.homes.get(access.buffer, access.buffer).scope

    def points(self, free: frozenset[Var]) -> int:
        """In one thread. What lacks an unrolled axis is computed once for all of it."""
        is_apart = is_rolled(self.stage, self.layout)
        return prod(
            n for a, n in self.turns.items() if a in free or (is_apart and a in self.stage.axes)
        )

    def nbytes(self, access: Access) -> int:
        free = ex.load(access).free
        return prod(n for a, n in self.extents.items() if a in free) * access.buffer.dtype.itemsize

    def everything(self) -> Features:
        stage, counted, layout = self.stage, self.counted, self.layout
        counted["issue"] += 8
        self.access(stage.target)
        if product := self.program.product(stage):
            self.product(product)
            return counted
        for x in ex.walk([stage.value]):
            if x.op == "load":
                self.access(x.attr)
            elif x.free:
                counted["issue"] += self.points(x.free) * _INSTRUCTIONS.get(x.op, 1)
        if stage.kind:
            results, across = layout.held(stage.axes), layout.bits(stage.reduced)
            counted["issue"] += prod(self.turns.values()) * (stage.value.op != "mul")
            counted["issue"] += 4 * results * (across % self.program.warp).bit_count()
            if warps := (across & self.program.across_warps).bit_count():
                counted["issue"] += 2 * results * 2**warps
                counted["barriers"] += 2
        if self.sources - {"register", "shared", "swizzled"}:
            counted["trips"] += self.trips()
        return counted

    def trips(self) -> float:
        stage, layout = self.stage, self.layout
        if ring := self.program.rings.get(stage.target.buffer):
            return 0.25 / (ring.depth - 1) ** 2
        vectors = {
            a: max(n // (layout.lanes if a == layout.vector_axis else 1), 1)
            for a, n in self.turns.items()
        }
        if is_rolled(stage, layout):
            return prod(vectors.values()) / layout.unroll
        loops = prod(vectors[axis] for axis in stage.reduced) if self.is_looped else 1
        largest = max((ex.load(a).free for a in stage.accesses), key=self.points)
        # More than this many vectors do not fit in registers at once.
        batches = max(self.points(largest) / layout.lanes / (32 // self.program.resident), 1)
        hidden = 0.5 if stage in self.program.asynchronous else 0
        return max(-(-loops // layout.unroll), batches) * (1 - hidden)

    def request(self, access: Access) -> tuple[int, int]:
        """What one instruction of a warp touches: the neighbours in a piece, and the pieces."""
        layout, run, pieces = self.layout, 1, 1
        for axis in ex.axes_of(ex.load(access)) & layout.digits.keys():
            is_dense = stride(access, axis, 2) == 1
            for i, (size, weight) in enumerate(layout.digits[axis]):
                is_vector = not (i or weight) and axis == layout.vector_axis
                in_warp = min(size, max(WARP // weight, 1)) if weight else 1
                if is_dense:
                    run *= layout.lanes if is_vector else in_warp
                else:
                    pieces *= in_warp
                is_dense = is_dense and (is_vector or bool(weight))
        return run, pieces

    def access(self, access: Access) -> None:
        scope, layout, counted = self.scope(access), self.layout, self.counted
        if scope == "register":
            return
        free, size = ex.load(access).free, access.buffer.dtype.itemsize
        run, pieces = self.request(access)
        is_vector = layout.vector_axis in free and stride(access, layout.vector_axis, 2) == 1
        requests = self.points(free) / (min(layout.lanes, 16 // size) if is_vector else 1)
        counted["issue"] += 2 * requests
        if scope in ("shared", "swizzled"):
            counted["wavefronts"] += WARPS * requests * max(run * pieces * size / LINE_BYTES, 1)
            counted["barriers"] += access == self.stage.target
            return
        counted["wavefronts"] += WARPS * requests * pieces * max(run * size / LINE_BYTES, 1)
        dense = max(
            (n for a, n in self.extents.items() if a in free and stride(access, a, 2) == 1),
            default=1,
        )
        is_ahead = self.stage.target.buffer in self.program.rings
        waste = max(2 * _SECTOR / max(dense * size, 1), 1)
        counted["copied" if is_ahead else "fetched"] += self.nbytes(access) * waste

    def product(self, product: Product) -> None:
        mma, (left, _, rows, columns, depth), layout = product
        counted, deep = self.counted, layout.span(depth)
        operations = 2 * THREADS * layout.held([rows, columns]) * deep
        counted["tensor"] += operations / (_WARP_MMA_RATE if mma.warps == 1 else 1)
        edges = 8 * layout.held([rows]) + 4 * layout.held([columns]) / mma.warps
        counted["wavefronts"] += WARPS * edges * deep * 2 / LINE_BYTES / (2 if mma.warps > 1 else 1)
        if self.stage.initial is not ex.load(self.stage.target):
            counted["issue"] += layout.held([rows, columns])
        if left.op != "load":
            counted["issue"] += layout.held([rows, depth])
        for x in ex.walk([left]):
            if x.op == "load" and x.attr.buffer not in self.program.padded:
                self.access(x.attr)
