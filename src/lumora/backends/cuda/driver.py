"""An NVIDIA GPU, through the driver API and the first GPU's primary context."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from lumora.backends.cuda import device, nvrtc, vendor
from lumora.backends.cuda.device import (
    DEFAULT_STREAM,
    BlockSize,
    DeviceHandle,
    GraphNode,
    KernelFunction,
)
from lumora.backends.cuda.tuning import POOL_RELEASE_BYTES
from lumora.backends.drivers import OUT_OF_MEMORY, check_not_forked
from lumora.errors import LumoraError
from lumora.graph import device_array, dtypes

MIN_CAPABILITY = 80  # It brought asynchronous copies and bfloat16.
_NO_DRIVER = "no NVIDIA driver was found: install one for CUDA 13, or use another device"


class NvidiaDevice(vendor.VendorDevice):
    prefix, dlpack_device = "cu", (device_array.CUDA, 0)

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise LumoraError(nvrtc.NOT_INSTALLED) from error
        self.api, self._process = driver, os.getpid()
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise LumoraError(_NO_DRIVER) from error
        if status:
            raise LumoraError(f"the NVIDIA driver has no GPU to offer ({status.name})")
        self._device = self._checked("cuDeviceGet", 0)
        name = self._checked("cuDeviceGetName", 128, self._device).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        if self.capability < MIN_CAPABILITY:
            raise LumoraError(f"{name} has compute capability {major}.{minor}, but 8.0 is needed")
        if self._checked("cuDriverGetVersion") // 1000 < int(nvrtc.version().split(".")[0]):
            raise LumoraError(f"the NVIDIA driver is too old for CUDA {nvrtc.version()}: update it")

        multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.gpu = device.gpu_of(self.capability, multiprocessors, shared_bytes)
        self.description = f"{name}, sm_{self.capability}, {multiprocessors} multiprocessors"
        self.fingerprint = f"{self.description} {nvrtc.version()}"

        self._context = self._checked("cuDevicePrimaryCtxRetain", self._device)
        # Other libraries' arrays, each with the event after which no kernel reads them.
        self._borrowed: deque[tuple[Any, Sequence[object]]] = deque()
        self._lock = threading.Lock()
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._all_streams_done = self.call("cuEventCreate", int(untimed))
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        pool = self.call("cuDeviceGetDefaultMemPool", self._device)
        self.call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(POOL_RELEASE_BYTES))

    def call(self, name: str, *args: Any) -> Any:
        """Restores the calling thread's context, which another library may rely on."""
        check_not_forked("CUDA", self._process)
        self._checked("cuCtxPushCurrent", self._context)
        try:
            return self._checked(name, *args)
        finally:
            self.api.cuCtxPopCurrent()

    def _checked(self, name: str, *args: Any) -> Any:
        status, *outputs = getattr(self.api, name)(*args)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise LumoraError(OUT_OF_MEMORY)
        if status:
            raise LumoraError(f"the NVIDIA driver failed in {name} ({status.name})")
        return outputs[0] if outputs else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._checked("cuDeviceGetAttribute", attribute, self._device)

    def total_memory(self) -> int:
        return int(self._checked("cuDeviceTotalMem", self._device))

    def build(self, source: str) -> Path:
        return nvrtc.build(source, self.capability)

    def load(self, binary: Path) -> DeviceHandle:
        module = self.call("cuModuleLoadData", binary.read_bytes())
        return DeviceHandle(module, partial(self.call, "cuModuleUnload"))

    def resident_blocks(self, function: Any, block: BlockSize) -> int:
        # A function has to opt in to more than 48 KiB of shared memory.
        limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, limit, block.shared_bytes)
        occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return self.call(occupancy, function, *block)

    def allocate(self, nbytes: int) -> DeviceHandle:
        address = self.call("cuMemAllocAsync", nbytes, DEFAULT_STREAM)
        return DeviceHandle(address, lambda x: self.call("cuMemFreeAsync", x, DEFAULT_STREAM))

    def upload_async(self, address: int, array: dtypes.Array) -> None:
        """The driver stages pageable memory before it returns."""
        self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, DEFAULT_STREAM)

    def wait_for_other_streams(self) -> None:
        """The device waits, not the host. Another thread's record only lengthens the wait."""
        self.call("cuCtxRecordEvent", self._context, self._all_streams_done)
        self.call("cuStreamWaitEvent", DEFAULT_STREAM, self._all_streams_done, 0)

    def launch(self, function: KernelFunction, parameters: Sequence[int]) -> None:
        arguments = vendor.KernelArguments(parameters)
        self.call("cuLaunchCooperativeKernel", *function.configuration, arguments.address)

    def graph(self, nodes: Sequence[GraphNode], parameters: Sequence[int]) -> Callable[[], None]:
        graph, added = self.call("cuGraphCreate", 0), list[Any]()
        try:
            for function, start, dependencies in nodes:
                arguments = vendor.KernelArguments(parameters, start)
                node = self.api.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.sharedMemBytes = function.handle, function.block.shared_bytes
                node.gridDimX, node.gridDimY, node.gridDimZ = function.blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = function.block.threads, 1, 1
                node.kernelParams = arguments.address
                earlier = [added[i] for i in dependencies]
                added.append(self.call("cuGraphAddKernelNode", graph, earlier, len(earlier), node))
            instance = self.call("cuGraphInstantiate", graph, 0)
        finally:
            self.call("cuGraphDestroy", graph)
        executable = DeviceHandle(instance, partial(self.call, "cuGraphExecDestroy"), needs=nodes)
        return lambda: self.call("cuGraphLaunch", executable.value, DEFAULT_STREAM)

    def record_event(self) -> Any:
        event = self.call("cuEventCreate", 0)
        self.call("cuEventRecord", event, DEFAULT_STREAM)
        return event

    def keep_until_done(self, arrays: Sequence[object]) -> None:
        with self._lock:
            done = self.record_event()
            self._borrowed.append((done, arrays))
            # Otherwise their owner could overwrite them on another stream while they are read.
            self.call("cuCtxWaitEvent", self._context, done)
            while self._borrowed and self._has_happened(self._borrowed[0][0]):
                self.call("cuEventDestroy", self._borrowed.popleft()[0])

    def _has_happened(self, event: Any) -> bool:
        try:
            self.call("cuEventQuery", event)
        except LumoraError:  # It is not ready. Any other failure shows at the next call.
            return False
        return True


open_driver = cache(NvidiaDevice)
