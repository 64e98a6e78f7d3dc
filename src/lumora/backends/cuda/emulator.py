"""A device that runs CUDA or HIP kernels on the host, for tests and for machines with no GPU.

Kernels are compiled as C++ against `emulator.h`. `emulator.cpp` then runs all of a launch's threads
on one host thread, in a random order that `LUMORA_EMULATOR_SEED` fixes.
"""

import ctypes
import os
import random
import shlex
import threading
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

from lumora.backends.compilers import Compiler
from lumora.backends.cuda import device
from lumora.backends.cuda.device import BlockSize, CudaDevice, GraphNode, KernelFunction
from lumora.backends.gpu.hardware import Gpu
from lumora.errors import LumoraError
from lumora.graph.device_array import HOST, DeviceArray
from lumora.graph.dtypes import Array, DType
from lumora.storage import digest

MULTIPROCESSORS = 2  # The default. With more, the tiler would cut small programs into more tiles.
_H100_SHARED_BYTES = 227 << 10
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-w")
_ALIGNMENT = 256  # As `cuMemAlloc` guarantees.
_BLOCKS = 3  # In every launch. An odd number divides few grids, so shares are uneven.
_launch_lock = threading.Lock()  # `emulator.cpp` keeps its state in globals.


class EmulatedDevice(CudaDevice):
    """`flags` pick the dialect of `kernel.h`, and `kernels` names it for the user."""

    dlpack_device = HOST, 0

    def __init__(self, cxx: str, kernels: str, gpu: Gpu, flags: tuple[str, ...]) -> None:
        self.description = f"{kernels} on the host, threads in random order: for checking"
        self.gpu, self._cxx, self._flags = gpu, cxx, flags
        self.fingerprint = digest(_compiler(cxx)[1], flags, gpu.multiprocessors)

    def build(self, source: str) -> Path:
        # Left to the first launch, this build would count against a search candidate's time limit.
        _scheduler(self._cxx)
        return _build_library(self._cxx, source, "-O1", *self._flags)

    def load(self, binary: Path) -> ctypes.CDLL:
        _scheduler(self._cxx)  # Kernels link to its functions as they load.
        return ctypes.CDLL(str(binary))

    def global_address(self, module: ctypes.CDLL, name: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(module, name))

    def function(self, module: ctypes.CDLL, name: str, block: BlockSize) -> KernelFunction:
        return KernelFunction(getattr(module, name), module, _BLOCKS, block)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """It is filled with NaN, which exposes a read that comes before the write."""
        owner = np.full(prod(shape) * dtype.itemsize + _ALIGNMENT, 0xFF, np.uint8)
        address = owner.ctypes.data + -owner.ctypes.data % _ALIGNMENT
        return DeviceArray(address, shape, dtype, self.dlpack_device, owner, self)

    def upload(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        """Every launch is complete when it returns."""

    def launch(self, function: KernelFunction, parameters: Sequence[int], start: int = 0) -> None:
        words = (ctypes.c_uint64 * len(parameters))(*parameters)
        numbers = map(ctypes.c_uint64, (start, function.blocks, *function.block, _seed()))
        with _launch_lock:
            fault = _scheduler(self._cxx).lumora_emulate(function.handle, words, *numbers)
        if fault:
            raise LumoraError(f"the emulator stopped a launch: {fault.decode()}")

    def graph(self, nodes: Sequence[GraphNode], parameters: Sequence[int]) -> Callable[[], None]:
        def launch_in_random_order() -> None:
            waiting, order = dict(enumerate(nodes)), random.Random(_seed())
            while waiting:
                ready = [i for i, x in waiting.items() if waiting.keys().isdisjoint(x.dependencies)]
                node = waiting.pop(order.choice(ready))
                self.launch(node.function, parameters, node.start)

        return launch_in_random_order


_emulated_device = cache(EmulatedDevice)


def open_emulator(kernels: str, gpu: Gpu, flags: tuple[str, ...] = ()) -> EmulatedDevice:
    return _emulated_device(os.environ.get("CXX", "").strip() or "c++", kernels, gpu, flags)


def open_h100_emulator() -> EmulatedDevice:
    """With a real GPU's number of multiprocessors, schedules are chosen as they would be there."""
    count = _setting("LUMORA_EMULATOR_MULTIPROCESSORS", minimum=MULTIPROCESSORS)
    return open_emulator("CUDA kernels", device.gpu_of(device.HOPPER, count, _H100_SHARED_BYTES))


def _seed() -> int:
    return _setting("LUMORA_EMULATOR_SEED", minimum=0)


def _setting(name: str, minimum: int) -> int:
    """An environment variable, whose minimum is also its default."""
    text = os.environ.get(name, "").strip() or str(minimum)
    if not text.isdecimal() or int(text) < minimum:
        raise LumoraError(f"{name} must be a whole number from {minimum} up, not {text!r}")
    return int(text)


@cache
def _compiler(cxx: str) -> tuple[Compiler, str]:
    """The compiler that `CXX` names, and a digest of its command and version."""
    command = [*shlex.split(cxx), *_FLAGS]
    remedies = "Install g++, or set CXX", "set CXX to g++ 12 or later"
    compiler = Compiler("C++", command[0], command, *remedies)
    return compiler, digest(command, compiler.run(["--version"]))


def _build_library(cxx: str, source: str, *flags: str) -> Path:
    compiler, version = _compiler(cxx)
    arguments = [*flags, *(f"-I{x}" for x in device.HEADER_FOLDERS), "-x", "c++", "-", "-o"]
    return device.cached_binary(
        source, ".so", (version, flags), lambda path: compiler.run([*arguments, str(path)], source)
    )


def _build_scheduler(cxx: str) -> Path:
    """The library of `emulator.cpp`. One serves every dialect."""
    return _build_library(cxx, (device.SOURCES / "emulator.cpp").read_text("utf-8"), "-O2")


@cache
def _scheduler(cxx: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(_build_scheduler(cxx)), ctypes.RTLD_GLOBAL)
    library.lumora_emulate.restype = ctypes.c_char_p
    return library
