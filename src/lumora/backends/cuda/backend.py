"""An NVIDIA GPU as a device, and its emulator."""

from collections.abc import Sequence

from lumora.backends.cuda import probe
from lumora.backends.cuda.device import Device
from lumora.backends.cuda.driver import open_driver
from lumora.backends.cuda.emulator import chosen_h100, open_emulator
from lumora.backends.cuda.launcher import Binary, Launcher, hold
from lumora.backends.cuda.printer import print_kernel, print_module
from lumora.backends.gpu.backend import GpuBackend
from lumora.compiler.backend import Limits, Slots
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.plan import Plan
from lumora.graph.device_array import DeviceArray
from lumora.graph.node import AnyArray


class CudaBackend(GpuBackend):
    name = "cuda"
    _folders: tuple[str, ...] = ("backends/cuda",)

    def __init__(self, threads: int | None = None) -> None:
        self.device = self._open()
        super().__init__(self.device, threads, *self._folders)

    def _open(self) -> Device:
        return open_driver()

    def print(self, kernel: Kernel) -> str:
        return print_kernel(kernel)

    def build(self, sources: Sequence[str]) -> Binary:
        return Binary(tuple(sources), self.device.build(print_module(sources, separate=False)))

    def load(
        self,
        plan: Plan,
        binaries: Binary,
        scratch_bytes: int,
        memory: Slots,
        rehearse: bool = False,
    ) -> Launcher:
        return Launcher(self.device, plan, binaries, scratch_bytes, memory, rehearse)

    def hold(self, array: AnyArray) -> DeviceArray:
        return hold(self.device, array)

    def limits(self) -> Limits:
        return probe.limits(self)


class EmulatorBackend(CudaBackend):
    name = "cuda-emulator"

    def _open(self) -> Device:
        return open_emulator(chosen_h100())
