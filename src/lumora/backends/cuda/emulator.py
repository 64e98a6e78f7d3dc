"""A device that runs CUDA or HIP kernels on the host, for tests and for machines with no GPU."""

import ctypes
import os
import random
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lumora.backends.compilers import Compiler
from lumora.backends.cuda.device import HEADERS, Entry, Node, gpu_of, headers
from lumora.backends.gpu.hardware import Gpu
from lumora.errors import LumoraError
from lumora.graph.device_array import HOST, DeviceArray
from lumora.graph.dtypes import Array, DType
from lumora.storage import cached_file, digest

_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-w")
_ALIGNMENT = 256
_BLOCKS = 3  # In every launch. An odd number divides few grids.
_one_at_a_time = threading.Lock()


class Emulated(NamedTuple):
    """`flags` pick the dialect of `kernel.h`."""

    kernels: str
    gpu: Gpu
    flags: tuple[str, ...] = ()


H100 = Emulated("CUDA kernels", gpu_of(90, 2, 227 << 10))


def chosen_h100() -> Emulated:
    """With a real GPU's number of multiprocessors, schedules are chosen as they would be there."""
    name = "LUMORA_EMULATOR_MULTIPROCESSORS"
    count = _setting(name, default=H100.gpu.multiprocessors, least=2)
    return H100._replace(gpu=replace(H100.gpu, multiprocessors=count))


class Emulator:
    """A GPU on one thread of the host. `LUMORA_EMULATOR_SEED` sets the order of its threads."""

    def __init__(self, compiler: str, model: Emulated) -> None:
        self.gpu, self.place = model.gpu, (HOST, 0)
        self.description = f"{model.kernels} on the host, threads in random order: for checking"
        self._compiler, command = compiler, [*shlex.split(compiler), *_FLAGS, *model.flags]
        remedies = "Install g++, or set CXX", "set CXX to g++ 12 or later"
        self._compile = Compiler("C++", command[0], command, *remedies).run
        self._toolchain = digest(command, self._compile(["--version"]))
        self.fingerprint = digest(self._toolchain, self.gpu.multiprocessors)

    def build(self, source: str) -> Path:
        # Left to the first launch, this build would count against a search candidate's time limit.
        _runtime(self._compiler)
        return self._build_library(source, "-O1")

    def build_runtime(self) -> Path:
        return self._build_library((HEADERS / "emulator.cpp").read_text(encoding="utf-8"), "-O2")

    def _build_library(self, source: str, level: str) -> Path:
        def create(path: Path) -> None:
            folders = [f"-I{HEADERS}", f"-I{HEADERS.with_name('hip')}"]
            self._compile([level, *folders, "-x", "c++", "-", "-o", str(path)], source)

        return cached_file("kernels", f"{digest(self._toolchain, headers(), source)}.so", create)

    def load(self, binary: Path) -> "_Module":
        _runtime(self._compiler)  # Kernels find its functions as they load.
        return _Module(ctypes.CDLL(str(binary)))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """It holds NaN, so that whatever is read before it is written shows."""
        owner = np.full(prod(shape) * dtype.itemsize + _ALIGNMENT, 0xFF, np.uint8)
        address = owner.ctypes.data + -owner.ctypes.data % _ALIGNMENT
        return DeviceArray(address, shape, dtype, self.place, owner, self)

    def upload(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    send = upload

    def download(self, address: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        """Nothing runs past the call that starts it."""

    def keep_until_done(self, arrays: Sequence[object]) -> None:
        """Likewise."""

    def launch(self, entry: Entry, parameters: Sequence[int], start: int = 0) -> None:
        words = (ctypes.c_uint64 * len(parameters))(*parameters)
        numbers = map(ctypes.c_uint64, (start, entry.blocks, entry.shared_bytes, _seed()))
        with _one_at_a_time:
            trouble = _runtime(self._compiler).lumora_emulate(entry.function, words, *numbers)
        if trouble:
            raise LumoraError(f"the emulator stopped a launch: {trouble.decode()}")

    def graph(self, nodes: Sequence[Node], parameters: Sequence[int]) -> Callable[[], None]:
        return partial(self._launch_in_any_order, nodes, parameters)

    def _launch_in_any_order(self, nodes: Sequence[Node], parameters: Sequence[int]) -> None:
        waiting, order = dict(enumerate(nodes)), random.Random(_seed())
        while waiting:
            ready = [i for i, node in waiting.items() if waiting.keys().isdisjoint(node.after)]
            entry, start, _ = waiting.pop(order.choice(ready))
            self.launch(entry, parameters, start)

    def seconds(self, launches: Callable[[], object]) -> float:
        start = time.perf_counter()
        launches()
        return time.perf_counter() - start


class _Module:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def facts(self, count: int) -> list[int]:
        return list((ctypes.c_int32 * count).in_dll(self.library, "lumora_facts"))

    def entry(self, name: str, shared_bytes: int) -> Entry:
        return Entry(getattr(self.library, name), _BLOCKS, shared_bytes)


def _seed() -> int:
    return _setting("LUMORA_EMULATOR_SEED", default=0, least=0)


def _setting(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise LumoraError(f"{name} must be a whole number from {least} up, not {text!r}")
    return int(text)


@cache
def _runtime(compiler: str) -> ctypes.CDLL:
    path = _emulator(compiler, H100).build_runtime()
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.lumora_emulate.restype = ctypes.c_char_p
    return library


_emulator = cache(Emulator)


def open_emulator(model: Emulated = H100) -> Emulator:
    return _emulator(os.environ.get("CXX", "").strip() or "c++", model)
