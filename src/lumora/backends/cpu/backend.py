"""The host's processor as a device."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lumora import _store
from lumora.backends.cpu import machine
from lumora.backends.cpu.launcher import Launcher
from lumora.backends.cpu.printer import print_kernel
from lumora.backends.cpu.targets import instruction_set
from lumora.backends.cpu.toolchain import HEADERS, toolchain
from lumora.graph.dtypes import Array
from lumora.kernel.loops import Kernel
from lumora.kernel.schedule import Target
from lumora.plan.backend import Limits, allocate
from lumora.plan.plan import Plan, Run

_PROBE_BYTES = 512 << 20


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None) -> None:
        self._toolchain = toolchain()
        instructions, vector_bytes, registers, dots = instruction_set(self._toolchain.has)
        caches = machine.cache_bytes(1, 32 << 10), machine.cache_bytes(2, 512 << 10)
        workers = threads or machine.usable_cores()
        self.target = Target(vector_bytes, registers, workers, *caches, dots)
        self.description = (
            f"{machine.processor_name()}, {instructions}, {self.target.workers} threads"
        )
        self.fingerprint = _store.digest(self.description, self.target, self._toolchain.fingerprint)

    def print(self, kernel: Kernel) -> str:
        return print_kernel(kernel)

    def build(self, source: str) -> Path:
        return self._toolchain.build(source)

    def load(
        self,
        plan: Plan,
        binaries: Sequence[Path],
        scratch_bytes: int,
        memory: Sequence[Array | None],
    ) -> Launcher:
        return Launcher(self._toolchain, self.target.workers, plan, binaries, scratch_bytes, memory)

    def limits(self) -> Limits:
        threads, vector_bytes = self.target.workers, self.target.vector_bytes
        source = f"#define LANES {vector_bytes // 4}\n" + (HEADERS / "probe.c").read_text("utf-8")
        memory = [
            allocate((n,), np.dtype(np.uint8)) for n in (threads * vector_bytes, _PROBE_BYTES)
        ]
        memory[1].fill(0)  # Untouched pages would all be one page.
        plan = Plan([Run(0, [(0, 0), (1, 0)], [0, 1, 2], True)], 0, 3)
        launch = self.load(plan, [self.build(source)], 0, memory)

        def best_seconds(vectors: int, rounds: int) -> float:
            times = []
            for _ in range(12):
                start = time.perf_counter()
                launch([], [threads, vectors, rounds])
                times.append(time.perf_counter() - start)
            return min(times)

        rounds = 5_000_000
        flops = threads * rounds * 12 * 2 * (vector_bytes // 4)
        read_seconds = best_seconds(_PROBE_BYTES // vector_bytes // threads, 0)
        return Limits(_PROBE_BYTES / read_seconds, flops / best_seconds(0, rounds), threads)
