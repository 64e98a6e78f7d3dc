"""An AMD GPU as a device, and its emulator at either size of wavefront."""

from lumora.backends.cuda.backend import CudaBackend
from lumora.backends.cuda.device import Device
from lumora.backends.cuda.emulator import Emulated, open_emulator
from lumora.backends.hip.architectures import ARCHITECTURES
from lumora.backends.hip.runtime import open_runtime


class HipBackend(CudaBackend):
    name = "hip"
    _folders = ("backends/cuda", "backends/hip")

    def _open(self) -> Device:
        return open_runtime()


class Emulator64(HipBackend):
    name, _architecture = "hip-emulator-64", "gfx942"

    def _open(self) -> Device:
        model = ARCHITECTURES[self._architecture]
        return open_emulator(
            Emulated(f"HIP kernels of {self._architecture}", model.gpu(2), model.flags)
        )


class Emulator32(Emulator64):
    name, _architecture = "hip-emulator-32", "gfx1100"
