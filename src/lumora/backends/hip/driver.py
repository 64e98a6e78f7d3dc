"""An AMD GPU, through HIP's module API."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from lumora.backends.cuda.device import (
    DEFAULT_STREAM,
    BlockSize,
    DeviceHandle,
    GraphNode,
    KernelFunction,
)
from lumora.backends.cuda.vendor import KernelArguments, VendorDevice
from lumora.backends.drivers import OUT_OF_MEMORY, check_not_forked
from lumora.backends.hip import api, hiprtc
from lumora.backends.hip.architectures import ARCHITECTURES, AmdArchitecture
from lumora.errors import LumoraError
from lumora.graph.device_array import ROCM

# `hipFree` waits for the GPU, so small allocations, such as a call's results, are kept for reuse.
# These limits bound the idle memory at 512 MiB. The other tuning constants are CUDA's.
MAX_POOLED_BYTES = 16 << 20
MAX_POOLED_OF_EACH_SIZE = 16


class AmdDevice(VendorDevice):
    prefix, dlpack_device = "hip", (ROCM, 0)

    def __init__(self) -> None:
        self.api, self._process = api.load_library("amdhip64", api.RUNTIME), os.getpid()
        count = ctypes.c_int()
        if self.api.hipGetDeviceCount(count) or not count.value:
            remedy = "check its driver, or use another device"
            raise LumoraError(f"HIP has no AMD GPU to offer: {remedy}")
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
        self._architecture = ARCHITECTURES.get(family, AmdArchitecture(self._attribute("WarpSize")))
        self.gpu = self._architecture.gpu(units)
        self.fingerprint = f"{self.description} {self._target} {hiprtc.version()}"
        self._pool = defaultdict[int, list[int]](list)  # Free addresses, by their size.

    def total_memory(self) -> int:
        return int(self.call("hipDeviceTotalMem", 0))

    def call(self, name: str, *args: Any) -> Any:
        """Restores the calling thread's current GPU, which another library may rely on."""
        check_not_forked("HIP", self._process)
        outputs = [api.OUTPUTS[kind]() for kind in api.RUNTIME[name] if kind in api.OUTPUTS]
        previous = ctypes.c_int()
        status = self.api.hipGetDevice(previous) or self.api.hipSetDevice(0)
        status = status or getattr(self.api, name)(*outputs, *args)
        self.api.hipSetDevice(previous)
        if status == api.CONSTANTS["hipErrorOutOfMemory"]:
            raise LumoraError(OUT_OF_MEMORY)
        if status:
            raise LumoraError(f"HIP failed in {name} (error {status})")
        return outputs[0].value if outputs else None

    def _attribute(self, name: str) -> int:
        return self.call("hipDeviceGetAttribute", api.CONSTANTS[f"hipDeviceAttribute{name}"], 0)

    def build(self, source: str) -> Path:
        return hiprtc.build(source, self._target, self._architecture.flags)

    def load(self, binary: Path) -> DeviceHandle:
        image = binary.read_bytes()  # HIP may go on reading it after the call.
        return DeviceHandle(self.call("hipModuleLoadData", image), self._unload, needs=image)

    def _unload(self, module: int) -> None:
        self.synchronize()
        self.call("hipModuleUnload", module)

    def resident_blocks(self, function: Any, block: BlockSize) -> int:
        occupancy = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor"
        return self.call(occupancy, function, *block)

    def allocate(self, nbytes: int) -> DeviceHandle:
        if nbytes <= MAX_POOLED_BYTES:
            nbytes = 1 << (nbytes - 1).bit_length()
        try:
            address = self._pool[nbytes].pop()
        except IndexError:
            address = self.call("hipMalloc", nbytes)
        return DeviceHandle(address, partial(self._free, nbytes))

    def _free(self, nbytes: int, address: int) -> None:
        if nbytes <= MAX_POOLED_BYTES and len(self._pool[nbytes]) < MAX_POOLED_OF_EACH_SIZE:
            self._pool[nbytes].append(address)
        else:
            self.call("hipFree", address)

    def wait_for_other_streams(self) -> None:
        """The host waits, since HIP has no event that covers every stream."""
        self.call("hipDeviceSynchronize")

    def launch(self, function: KernelFunction, parameters: Sequence[int]) -> None:
        arguments = KernelArguments(parameters)
        self.call("hipModuleLaunchCooperativeKernel", *function.configuration, arguments.address)

    def graph(self, nodes: Sequence[GraphNode], parameters: Sequence[int]) -> Callable[[], None]:
        """Not a HIP graph: the kernels are launched one after another."""
        launches = [(node.function, KernelArguments(parameters, node.start)) for node in nodes]

        def launch() -> None:
            for function, arguments in launches:
                self.call("hipModuleLaunchKernel", *function.configuration, arguments.address, None)

        return launch

    def record_event(self) -> Any:
        event = self.call("hipEventCreate")
        self.call("hipEventRecord", event, DEFAULT_STREAM)
        return event


open_driver = cache(AmdDevice)
