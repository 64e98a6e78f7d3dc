"""An NVIDIA GPU, through the driver. All work goes to the default stream of its primary context."""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lumora.backends.cuda import nvrtc
from lumora.backends.cuda.device import Entry, Node, gpu_of, kernel_arguments
from lumora.backends.gpu.hardware import THREADS
from lumora.errors import LumoraError
from lumora.graph.device_array import CUDA, DeviceArray
from lumora.graph.dtypes import Array, DType

OLDEST = 80  # The compute capability that brought asynchronous copies and bfloat16.
STREAM = 0
_NO_DRIVER = "no NVIDIA driver was found: install one for CUDA 13, or use another device"


class Driver:
    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise LumoraError(nvrtc.MISSING) from error
        self.api, self._process = driver, os.getpid()
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise LumoraError(_NO_DRIVER) from error
        if status:
            raise LumoraError(f"the NVIDIA driver has no GPU to offer ({status.name})")
        self._device = self._result("cuDeviceGet", 0)
        name = self._result("cuDeviceGetName", 128, self._device).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        if self.capability < OLDEST:
            raise LumoraError(f"{name} has compute capability {major}.{minor}, but 8.0 is needed")
        if self._result("cuDriverGetVersion") // 1000 < int(nvrtc.version().split(".")[0]):
            raise LumoraError(f"the NVIDIA driver is too old for CUDA {nvrtc.version()}: update it")
        count = self._attribute("MULTIPROCESSOR_COUNT")
        self.gpu = gpu_of(
            self.capability, count, self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        )
        self.description = f"{name}, sm_{self.capability}, {count} multiprocessors"
        self.fingerprint, self.place = f"{self.description} {nvrtc.version()}", (CUDA, 0)
        self._context = self._result("cuDevicePrimaryCtxRetain", self._device)
        self._in_use: deque[tuple[Any, Sequence[object]]] = deque()
        self._lock = threading.Lock()
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._all_streams_done = self.call("cuEventCreate", int(untimed))
        # By default the pool gives its memory back at every wait, and each call would map it anew.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        pool = self.call("cuDeviceGetDefaultMemPool", self._device)
        self.call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(1 << 30))

    def _result(self, name: str, *args: Any) -> Any:
        status, *results = getattr(self.api, name)(*args)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise LumoraError("the GPU is out of memory: free some, or use smaller sizes")
        if status:
            raise LumoraError(f"the NVIDIA driver failed in {name} ({status.name})")
        return results[0] if results else None

    def call(self, name: str, *args: Any) -> Any:
        """Any thread may call. Its context is restored, for that is another library's device."""
        if os.getpid() != self._process:
            raise LumoraError("CUDA cannot be used after a fork: start processes with 'spawn'")
        self._result("cuCtxPushCurrent", self._context)
        try:
            return self._result(name, *args)
        finally:
            self.api.cuCtxPopCurrent()

    def release_with(self, owner: object, name: str, *args: Any) -> None:
        def release() -> None:
            with suppress(LumoraError):  # After a fork or a fault, there is nothing to free.
                self.call(name, *args)

        weakref.finalize(owner, release).atexit = False

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._result("cuDeviceGetAttribute", attribute, self._device)

    def build(self, source: str) -> Path:
        return nvrtc.build(source, self.capability)

    def load(self, binary: Path) -> "_Module":
        return _Module(self, binary)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        address = self.call("cuMemAllocAsync", max(prod(shape) * dtype.itemsize, 1), STREAM)
        owner = _Allocation()
        self.release_with(owner, "cuMemFreeAsync", address, STREAM)
        return DeviceArray(int(address), shape, dtype, self.place, owner, self)

    def upload(self, address: int, array: Array) -> None:
        if array.nbytes:
            self.call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def send(self, address: int, array: Array) -> None:
        """The driver stages pageable memory before it returns."""
        self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, STREAM)

    def download(self, address: int, array: Array) -> None:
        if array.nbytes:
            self.call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", STREAM)

    def wait_for_other_streams(self) -> None:
        """The device waits, not the host. Threads share the event: a later record covers more."""
        self.call("cuCtxRecordEvent", self._context, self._all_streams_done)
        self.call("cuStreamWaitEvent", STREAM, self._all_streams_done, 0)

    def launch(self, entry: Entry, parameters: Sequence[int]) -> None:
        words, pointers = kernel_arguments(parameters, 0)
        grid = entry.blocks, 1, 1, THREADS, 1, 1, entry.shared_bytes, STREAM
        self.call("cuLaunchCooperativeKernel", entry.function[0], *grid, ctypes.addressof(pointers))
        del words

    def graph(self, nodes: Sequence[Node], parameters: Sequence[int]) -> Callable[[], None]:
        graph, added = self.call("cuGraphCreate", 0), list[Any]()
        try:
            for entry, start, after in nodes:
                words, pointers = kernel_arguments(parameters, start)
                node = self.api.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.sharedMemBytes = entry.function[0], entry.shared_bytes
                node.gridDimX, node.gridDimY, node.gridDimZ = entry.blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = THREADS, 1, 1
                node.kernelParams = ctypes.addressof(pointers)
                earlier = [added[i] for i in after]
                added.append(self.call("cuGraphAddKernelNode", graph, earlier, len(earlier), node))
                del words
            executable = self.call("cuGraphInstantiate", graph, 0)
        finally:
            self.call("cuGraphDestroy", graph)

        def launch(modules: object = nodes) -> None:
            self.call("cuGraphLaunch", executable, STREAM)

        self.release_with(launch, "cuGraphExecDestroy", executable)
        return launch

    def _event(self) -> Any:
        event = self.call("cuEventCreate", 0)
        self.call("cuEventRecord", event, STREAM)
        return event

    def seconds(self, launches: Callable[[], object]) -> float:
        start = self._event()
        launches()
        end = self._event()
        self.call("cuEventSynchronize", end)
        milliseconds = self.call("cuEventElapsedTime", start, end)
        for event in (start, end):
            self.call("cuEventDestroy", event)
        return milliseconds / 1000

    def keep_until_done(self, arrays: Sequence[object]) -> None:
        with self._lock:
            done = self._event()
            self._in_use.append((done, arrays))
            # Otherwise their owner could overwrite them on another stream while they are read.
            self.call("cuCtxWaitEvent", self._context, done)
            while self._in_use and self._has_happened(self._in_use[0][0]):
                self.call("cuEventDestroy", self._in_use.popleft()[0])

    def _has_happened(self, event: Any) -> bool:
        try:
            self.call("cuEventQuery", event)
        except LumoraError:  # It is not ready. Any other failure shows at the next call.
            return False
        return True


class _Allocation:
    """Its end frees a block of the device's memory."""


class _Module:
    def __init__(self, driver: Driver, binary: Path) -> None:
        self.driver, self.handle = driver, driver.call("cuModuleLoadData", binary.read_bytes())
        driver.release_with(self, "cuModuleUnload", self.handle)

    def facts(self, count: int) -> list[int]:
        facts = np.empty(count, np.int32)
        self.driver.download(
            int(self.driver.call("cuModuleGetGlobal", self.handle, b"lumora_facts")), facts
        )
        return facts.tolist()

    def entry(self, name: str, shared_bytes: int) -> Entry:
        call, attributes = self.driver.call, self.driver.api.CUfunction_attribute
        function = call("cuModuleGetFunction", self.handle, name.encode())
        most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, most, shared_bytes)
        resident = call(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, THREADS, shared_bytes
        )
        # No more than the cost model and the scratch memory count on.
        blocks = min(resident, 2) * self.driver.gpu.multiprocessors
        return Entry((function, self), blocks, shared_bytes)


open_driver = cache(Driver)
