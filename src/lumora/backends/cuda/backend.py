"""The devices `cuda` and `cuda-emulator`."""

from collections.abc import Sequence

from lumora.backends.cuda import probe
from lumora.backends.cuda.device import CudaDevice
from lumora.backends.cuda.driver import open_driver
from lumora.backends.cuda.emulator import open_h100_emulator
from lumora.backends.cuda.launcher import CompiledKernels, CudaLauncher
from lumora.backends.cuda.printer import print_kernel, print_module
from lumora.backends.gpu.backend import GpuBackend
from lumora.compiler.backend import Limits, Slots
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.plan import Plan
from lumora.graph.device_array import DeviceArray
from lumora.graph.node import AnyArray


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self, threads: int | None = None) -> None:
        self.device = self._open()
        super().__init__(self.device, threads, "backends/cuda", "backends/hip")

    def _open(self) -> CudaDevice:
        return open_driver()

    def print(self, kernel: Kernel) -> str:
        return print_kernel(kernel)

    def build(self, sources: Sequence[str]) -> CompiledKernels:
        return CompiledKernels(sources, self.device.build(print_module(sources, separate=False)))

    def load(
        self,
        plan: Plan,
        binaries: CompiledKernels,
        scratch_bytes: int,
        memory: Slots,
        rehearse: bool = False,
    ) -> CudaLauncher:
        return CudaLauncher(self.device, plan, binaries, scratch_bytes, memory, autotune=rehearse)

    def hold(self, array: AnyArray) -> DeviceArray:
        return self.device.hold(array)

    def limits(self) -> Limits:
        return probe.measure_limits(self)


class CudaEmulatorBackend(CudaBackend):
    name = "cuda-emulator"

    def _open(self) -> CudaDevice:
        return open_h100_emulator()
