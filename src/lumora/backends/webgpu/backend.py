"""The device `webgpu`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lumora.backends.gpu.backend import GpuBackend
from lumora.backends.gpu.features import PRIOR
from lumora.backends.webgpu import adapter, launcher, printer
from lumora.compiler.backend import Limits, Slots
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.plan import Plan
from lumora.graph import dtypes, trace
from lumora.runtime.options import Options
from lumora.runtime.program import build_program

# `limits` multiplies matrices of this side, sums the rows of this many, and takes the best trial.
_PROBE_SIDE, _PROBE_SQUARES, _PROBE_TRIALS = 1024, 16, 3


class WebGpuBackend(GpuBackend):
    name = "webgpu"
    device: adapter.WebGpuAdapter
    prior = PRIOR | {"alone": 0.0}  # Each kernel is launched by itself.

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(adapter.open_adapter(), threads, "backends/webgpu")

    def print(self, kernel: Kernel) -> str:
        return printer.print_kernel(kernel, self.device.dialect)

    def build(self, sources: Sequence[str]) -> tuple[str, ...]:
        """WebGPU has no binaries. Its drivers keep caches of their own."""
        return tuple(sources)

    def load(
        self, plan: Plan, binaries: Any, scratch_bytes: int, memory: Slots, rehearse: bool = False
    ) -> launcher.WebGpuLauncher:
        return launcher.WebGpuLauncher(self.device, plan, binaries, scratch_bytes, memory)

    def limits(self) -> Limits:
        """The bandwidth of Lumora's own row sum, and the throughput of its matrix product."""
        square = np.ones((_PROBE_SIDE, _PROBE_SIDE), np.float32)
        rows = np.tile(square, (_PROBE_SQUARES, 1))

        def best_seconds(function: Callable[[Any], Any], x: dtypes.Array) -> float:
            program = build_program(trace(function, x), {}, Options(self.name, 0))
            given = [self.hold(x)]
            return min(self.seconds(lambda: program.run(given, {})) for _ in range(_PROBE_TRIALS))

        bandwidth = rows.nbytes / best_seconds(lambda x: x.sum(axis=1), rows)
        flops = 2 * _PROBE_SIDE**3 / best_seconds(lambda x: x @ x, square)
        return Limits(bandwidth, flops, self.target.workers)
