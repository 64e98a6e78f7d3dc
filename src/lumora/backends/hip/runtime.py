"""An AMD GPU, through HIP's module API. All work goes to the default stream of the first GPU."""

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lumora.backends.cuda.device import Entry, Node, kernel_arguments
from lumora.backends.gpu.hardware import THREADS
from lumora.backends.hip import api, hiprtc
from lumora.backends.hip.architectures import ARCHITECTURES, Architecture
from lumora.errors import LumoraError
from lumora.graph.device_array import ROCM, DeviceArray
from lumora.graph.dtypes import Array, DType

STREAM = None
_SPARE_BYTES, _SPARES = 16 << 20, 16  # Freeing waits for the GPU, so a call's results are reused.


class Runtime:
    def __init__(self) -> None:
        self._api, self._process, count = api.library("amdhip64", api.RUNTIME), os.getpid(), c_int()
        if self._api.hipGetDeviceCount(byref(count)) or not count.value:
            raise LumoraError(
                "HIP has no AMD GPU to offer: check its driver, or use another device"
            )
        name = ctypes.create_string_buffer(256)
        properties = ctypes.create_string_buffer(api.CONSTANTS["sizeof(hipDeviceProp_t)"])
        self.call("hipDeviceGetName", name, len(name), 0)
        self.call("hipGetDevicePropertiesR0600", properties, 0)
        start = api.CONSTANTS["offsetof(hipDeviceProp_t, gcnArchName)"]
        self._target = properties.raw[start:].partition(b"\0")[0].decode()  # As gfx90a:xnack-.
        family, units = self._target.partition(":")[0], self._attribute("MultiprocessorCount")
        self.description = f"{name.value.decode()}, {family}, {units} compute units"
        if not self._attribute("CooperativeLaunch"):
            raise LumoraError(f"{self.description} has no cooperative launches: try device webgpu")
        self._model = ARCHITECTURES.get(family, Architecture(self._attribute("WarpSize")))
        self.gpu, self.place = self._model.gpu(units), (ROCM, 0)
        self.fingerprint = f"{self.description} {self._target} {hiprtc.version()}"
        self._spare = defaultdict[int, list[int]](list)

    def call(self, name: str, *args: Any) -> None:
        """Any thread may call. Its current GPU is restored, for another library may rely on it."""
        if os.getpid() != self._process:
            raise LumoraError("HIP cannot be used after a fork: start processes with 'spawn'")
        status = self._api.hipGetDevice(byref(before := c_int())) or self._api.hipSetDevice(0)
        status = status or getattr(self._api, name)(*args)
        self._api.hipSetDevice(before)
        if status == api.CONSTANTS["hipErrorOutOfMemory"]:
            raise LumoraError("the GPU is out of memory: free some, or use smaller sizes")
        if status:
            raise LumoraError(f"HIP failed in {name} (error {status})")

    def result(self, kind: Any, name: str, *args: Any) -> Any:
        self.call(name, byref(found := kind()), *args)
        return found.value

    def release_with(self, owner: object, release: Callable[[], None]) -> None:
        def at_the_end() -> None:
            if os.getpid() == self._process:
                release()

        weakref.finalize(owner, at_the_end).atexit = False

    def _attribute(self, name: str) -> int:
        return self.result(
            c_int, "hipDeviceGetAttribute", api.CONSTANTS[f"hipDeviceAttribute{name}"], 0
        )

    def build(self, source: str) -> Path:
        return hiprtc.build(source, self._target, self._model.flags)

    def load(self, binary: Path) -> "_Module":
        return _Module(self, binary)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        nbytes = max(prod(shape) * dtype.itemsize, 1)
        nbytes = 1 << (nbytes - 1).bit_length() if nbytes <= _SPARE_BYTES else nbytes
        try:
            address = self._spare[nbytes].pop()
        except IndexError:
            address = self.result(c_void_p, "hipMalloc", nbytes)
        self.release_with(owner := _Allocation(), partial(self._free, address, nbytes))
        return DeviceArray(address, shape, dtype, self.place, owner, self)

    def _free(self, address: int, nbytes: int) -> None:
        if nbytes <= _SPARE_BYTES and len(self._spare[nbytes]) < _SPARES:
            self._spare[nbytes].append(address)
        else:
            self.call("hipFree", address)

    def upload(self, address: int, array: Array) -> None:
        if array.nbytes:
            self.call("hipMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    send = upload

    def download(self, address: int, array: Array) -> None:
        if array.nbytes:
            self.call("hipMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        self.call("hipStreamSynchronize", STREAM)

    def wait_for_other_streams(self) -> None:
        """The host waits, since HIP has no event that covers every stream."""
        self.call("hipDeviceSynchronize")

    def launch(self, entry: Entry, parameters: Sequence[int]) -> None:
        self._start("hipModuleLaunchCooperativeKernel", entry, kernel_arguments(parameters, 0))

    def graph(self, nodes: Sequence[Node], parameters: Sequence[int]) -> Callable[[], None]:
        """One kernel after another."""
        launches = [(entry, kernel_arguments(parameters, start)) for entry, start, _ in nodes]

        def launch() -> None:
            for entry, arguments in launches:
                self._start("hipModuleLaunchKernel", entry, arguments, None)

        return launch

    def _start(self, how: str, entry: Entry, arguments: tuple[Any, Any], *more: Any) -> None:
        grid = entry.blocks, 1, 1, THREADS, 1, 1, entry.shared_bytes, STREAM
        self.call(how, entry.function[0], *grid, arguments[1], *more)

    def seconds(self, launches: Callable[[], object]) -> float:
        start, end = (self.result(c_void_p, "hipEventCreate") for _ in range(2))
        try:
            self.call("hipEventRecord", start, STREAM)
            launches()
            self.call("hipEventRecord", end, STREAM)
            self.call("hipEventSynchronize", end)
            return self.result(c_float, "hipEventElapsedTime", start, end) / 1000
        finally:
            for event in (start, end):
                self.call("hipEventDestroy", event)

    def keep_until_done(self, arrays: Sequence[object]) -> None:
        self.synchronize()


class _Allocation:
    """Its end frees a block of the device's memory."""


class _Module:
    def __init__(self, runtime: Runtime, binary: Path) -> None:
        self._runtime, self._image = runtime, binary.read_bytes()  # HIP may read it later.
        self._handle = runtime.result(c_void_p, "hipModuleLoadData", self._image)
        runtime.release_with(self, partial(_unload, runtime, self._handle))

    def facts(self, count: int) -> list[int]:
        where = byref(c_size_t()), self._handle, b"lumora_facts"
        address = self._runtime.result(c_void_p, "hipModuleGetGlobal", *where)
        self._runtime.download(address, facts := np.empty(count, np.int32))
        return facts.tolist()

    def entry(self, name: str, shared_bytes: int) -> Entry:
        result, occupancy = (
            self._runtime.result,
            "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
        )
        function = result(c_void_p, "hipModuleGetFunction", self._handle, name.encode())
        # No more than the cost model and the scratch memory count on.
        resident = min(result(c_int, occupancy, function, THREADS, shared_bytes), 2)
        return Entry((function, self), resident * self._runtime.gpu.multiprocessors, shared_bytes)


def _unload(runtime: Runtime, module: int) -> None:
    runtime.synchronize()
    runtime.call("hipModuleUnload", module)


open_runtime = cache(Runtime)
