"""An NVIDIA GPU as a device, and its emulator."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lumora import _store
from lumora._device_array import DeviceArray
from lumora.backends.cuda import probe
from lumora.backends.cuda.device import Device
from lumora.backends.cuda.driver import open_driver
from lumora.backends.cuda.emulator import open_emulator
from lumora.backends.cuda.launcher import Binary, Launcher, hold
from lumora.backends.cuda.printer import print_kernel, print_module
from lumora.backends.gpu.features import PRIOR, Features, features
from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.lowering import lower
from lumora.backends.gpu.placement import place
from lumora.backends.gpu.program import BlockProgram
from lumora.backends.gpu.tiler import BlockTiler
from lumora.backends.origin import origin
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Var
from lumora.graph.node import Memory, Node
from lumora.kernel.loops import Kernel
from lumora.kernel.schedule import Chooser, Target
from lumora.plan.backend import Limits, Slots
from lumora.plan.plan import Plan
from lumora.rewrite.expr import Panel, Region

_PART_SIZES = (32, 64, 128, 256, 1024, 4096, 65536)
_uploaded: WeakValueDictionary[Any, DeviceArray] = WeakValueDictionary()


class CudaBackend:
    name = "cuda"
    prior: Mapping[str, float] = PRIOR

    def __init__(self, threads: int | None = None) -> None:
        self.device, self.threads = self._open(), threads or min(os.cpu_count() or 1, 16)
        self.gpu, self.description = self.device.gpu, self.device.description
        workers = 2 * self.gpu.multiprocessors
        self.target = Target(
            VECTOR_BYTES, 255, workers, part_sizes=_PART_SIZES, light=8192, has_panels=False
        )
        version = _store.code_version("backends/gpu", "backends/cuda")
        self.fingerprint = _store.digest(self.device.fingerprint, version)

    def _open(self) -> Device:
        return open_driver()

    def tile(self, region: Region, choose: Chooser) -> BlockProgram:
        return place(region, BlockTiler(choose, self.target, gpu=self.gpu))

    def features(self, program: BlockProgram, sizes: Mapping[Var, int], cold: bool) -> Features:
        return features(program, sizes, self.gpu, cold)

    def lower(self, program: BlockProgram) -> Kernel:
        return lower(program)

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

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.device.empty(shape, dtype)

    def hold(self, array: Memory) -> DeviceArray:
        return hold(self.device, array)

    def weights(self, panels: Mapping[Node, Panel | None]) -> dict[Node, DeviceArray]:
        """Programs that find the same values share one copy."""
        held = {}
        for node in panels:
            array = node.attr.array
            key = self.device, origin(array) or _digest(array), array.shape, array.dtype
            found = _uploaded.get(key)
            held[node] = _uploaded[key] = self.hold(array) if found is None else found
        return held

    def seconds(self, launches: Callable[[], object]) -> float:
        return self.device.seconds(launches)

    def limits(self) -> Limits:
        return probe.limits(self)


def _digest(array: Array) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


class EmulatorBackend(CudaBackend):
    name = "cuda-emulator"

    def _open(self) -> Device:
        return open_emulator()
