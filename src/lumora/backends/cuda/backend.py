"""The devices `cuda` and `cuda-emulator`."""

from collections.abc import Sequence
from typing import Any

from lumora.backends.cuda.device import SOURCES, CudaDevice
from lumora.backends.cuda.driver import open_driver
from lumora.backends.cuda.emulator import open_h100_emulator
from lumora.backends.cuda.launcher import CompiledKernels, CudaLauncher
from lumora.backends.cuda.printer import print_kernel, print_module
from lumora.backends.gpu.backend import GpuBackend
from lumora.backends.gpu.hardware import THREADS, VECTOR_BYTES
from lumora.compiler.backend import Limits, Slots
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.graph import dtypes

# In `limits`, each thread reads this many vectors, which together overflow L2, or does this many
# rounds of independent multiply-adds. The number of chains is fixed by `probe.cu`.
_VECTORS, _ROUNDS, _CHAINS = 1024, 8192, 16
_LAUNCHES, _TRIALS = 4, 3  # A trial queues several launches, to hide the host's latency.


class CudaBackend(GpuBackend):
    name = "cuda"
    device: CudaDevice

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(self._open(), threads, "backends/cuda", "backends/hip")

    def _open(self) -> CudaDevice:
        return open_driver()

    def print(self, kernel: Kernel) -> str:
        return print_kernel(kernel)

    def build(self, sources: Sequence[str]) -> CompiledKernels:
        return CompiledKernels(sources, self.device.build(print_module(sources, separate=False)))

    def load(
        self, plan: Plan, binaries: Any, scratch_bytes: int, memory: Slots, rehearse: bool = False
    ) -> CudaLauncher:
        return CudaLauncher(self.device, plan, binaries, scratch_bytes, memory, autotune=rehearse)

    def limits(self) -> Limits:
        """Measures memory bandwidth and float32 throughput, with the kernel in `probe.cu`."""
        tiles = self.target.workers
        threads = tiles * THREADS
        nbytes, flops = threads * _VECTORS * VECTOR_BYTES, threads * _ROUNDS * _CHAINS * 2
        memory = [self.empty((threads,), dtypes.float32), self.empty((nbytes,), dtypes.uint8)]
        run = KernelRun(0, operands=[(0, 0), (1, 0)], sizes=[0, 1, 2])
        binary = self.build([(SOURCES / "probe.cu").read_text(encoding="utf-8")])
        launch = self.load(Plan([run], arena_bytes=0, size_count=3), binary, 0, memory)

        def best_seconds(vectors: int, rounds: int) -> float:
            def trial() -> object:
                return [launch([], [tiles, vectors, rounds]) for _ in range(_LAUNCHES)]

            return min(self.seconds(trial) for _ in range(_TRIALS)) / _LAUNCHES

        return Limits(nbytes / best_seconds(_VECTORS, 0), flops / best_seconds(0, _ROUNDS), tiles)


class CudaEmulatorBackend(CudaBackend):
    name = "cuda-emulator"

    def _open(self) -> CudaDevice:
        return open_h100_emulator()
