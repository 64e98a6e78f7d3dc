"""The device `hip`, and its emulators with wavefronts of 64 and of 32 threads."""

from lumora.backends.cuda import CudaBackend
from lumora.backends.cuda.device import CudaDevice
from lumora.backends.cuda.emulator import MULTIPROCESSORS, open_emulator
from lumora.backends.hip.architectures import ARCHITECTURES
from lumora.backends.hip.driver import open_driver


class HipBackend(CudaBackend):
    name = "hip"

    def _open(self) -> CudaDevice:
        return open_driver()


class HipEmulator64Backend(HipBackend):
    name, _target = "hip-emulator-64", "gfx942"

    def _open(self) -> CudaDevice:
        architecture = ARCHITECTURES[self._target]
        gpu = architecture.gpu(MULTIPROCESSORS)
        return open_emulator(f"HIP kernels of {self._target}", gpu, architecture.flags)


class HipEmulator32Backend(HipEmulator64Backend):
    name, _target = "hip-emulator-32", "gfx1100"
