"""The device `webgpu`."""

from collections.abc import Sequence

import numpy as np

from lumora.backends.gpu.backend import GpuBackend
from lumora.backends.gpu.features import PRIOR
from lumora.backends.webgpu.adapter import open_adapter
from lumora.backends.webgpu.launcher import WebGpuLauncher
from lumora.backends.webgpu.printer import print_kernel
from lumora.compiler.backend import Limits, Slots
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.plan import Plan
from lumora.graph import dtypes, primitives
from lumora.graph.device_array import DeviceArray
from lumora.graph.index import concrete
from lumora.graph.node import AnyArray, Graph, Node
from lumora.runtime.options import Options
from lumora.runtime.program import build_program

_PROBE_SIDE = 1024  # Of the matrices with which `limits` is measured.


class WebGpuBackend(GpuBackend):
    name = "webgpu"
    prior = PRIOR | {"alone": 0.0}  # Each kernel is launched by itself.

    def __init__(self, threads: int | None = None) -> None:
        self.adapter = open_adapter()
        super().__init__(self.adapter, threads, "backends/webgpu")

    def print(self, kernel: Kernel) -> str:
        return print_kernel(kernel, self.adapter.dialect)

    def build(self, sources: Sequence[str]) -> tuple[str, ...]:
        """WebGPU has no binaries. Its drivers keep caches of their own."""
        return tuple(sources)

    def load(
        self,
        plan: Plan,
        binaries: Sequence[str],
        scratch_bytes: int,
        memory: Slots,
        rehearse: bool = False,
    ) -> WebGpuLauncher:
        return WebGpuLauncher(self.adapter, plan, binaries, scratch_bytes, memory)

    def hold(self, array: AnyArray) -> DeviceArray:
        return self.adapter.hold(array)

    def limits(self) -> Limits:
        """The bandwidth of Lumora's own row sum, and the throughput of its matrix product."""
        side = _PROBE_SIDE
        square = primitives.placeholder(dtypes.float32, (side, side))
        left = primitives.broadcast(primitives.reshape(square, (side, side, 1)), (side,) * 3)
        terms = primitives.elementwise("mul", left, primitives.broadcast(square, (side,) * 3))
        rows = primitives.placeholder(dtypes.float32, (16 * side, side))

        def best_seconds(x: Node, summed: Node) -> float:
            graph = Graph((x,), (primitives.reduce("sum", summed, [1]),))
            program = build_program(graph, {}, Options(self.name, 0))
            given = [self.hold(np.ones(concrete(x.shape, {}), x.dtype))]
            return min(self.seconds(lambda: program.run(given, {})) for _ in range(3))

        reading, multiplying = best_seconds(rows, rows), best_seconds(square, terms)
        return Limits(4 * 16 * side**2 / reading, 2 * side**3 / multiplying, self.target.workers)
