"""What NVIDIA's driver API and HIP's module API share: many functions differ only in prefix."""

import ctypes
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Protocol

from lumora.backends.cuda.device import (
    DEFAULT_STREAM,
    BlockSize,
    CudaDevice,
    DeviceHandle,
    KernelFunction,
)
from lumora.backends.gpu.tuning import BLOCKS_PER_MULTIPROCESSOR
from lumora.graph import DeviceArray, dtypes


class VendorDevice(CudaDevice, Protocol):
    """A real GPU. All work goes to the default stream of the first one."""

    prefix: str  # Of the API's function names: "cu" or "hip".

    def call(self, name: str, *args: Any) -> Any:
        """Calls an API function with its inputs, and returns its first output."""

    def allocate(self, nbytes: int) -> DeviceHandle: ...

    def resident_blocks(self, function: Any, block: BlockSize) -> int:
        """How many blocks fit on one multiprocessor."""

    def record_event(self) -> Any: ...

    def global_address(self, module: DeviceHandle, name: str) -> int:
        return int(self.call(f"{self.prefix}ModuleGetGlobal", module.value, name.encode()))

    def function(self, module: DeviceHandle, name: str, block: BlockSize) -> KernelFunction:
        handle = self.call(f"{self.prefix}ModuleGetFunction", module.value, name.encode())
        resident = min(self.resident_blocks(handle, block), BLOCKS_PER_MULTIPROCESSOR)
        return KernelFunction(handle, module, resident * self.gpu.multiprocessors, block)

    def empty(self, shape: tuple[int, ...], dtype: dtypes.DType) -> DeviceArray:
        memory = self.allocate(max(prod(shape) * dtype.itemsize, 1))
        return DeviceArray(int(memory.value), shape, dtype, self.dlpack_device, memory, self)

    def zeros(self, shape: tuple[int, ...], dtype: dtypes.DType) -> DeviceArray:
        array = self.empty(shape, dtype)
        if nbytes := prod(shape) * dtype.itemsize:
            self.call(f"{self.prefix}MemsetD8", array.address, 0, nbytes)
        return array

    def upload(self, address: int, array: dtypes.Array) -> None:
        if array.nbytes:
            self.call(f"{self.prefix}MemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: dtypes.Array) -> None:
        if array.nbytes:
            self.call(f"{self.prefix}MemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        self.call(f"{self.prefix}StreamSynchronize", DEFAULT_STREAM)

    def seconds(self, launches: Callable[[], object]) -> float:
        events = [self.record_event()]
        try:
            launches()
            events.append(self.record_event())
            self.call(f"{self.prefix}EventSynchronize", events[-1])
            return self.call(f"{self.prefix}EventElapsedTime", *events) / 1000
        finally:
            for event in events:
                self.call(f"{self.prefix}EventDestroy", event)


class KernelArguments:
    """A kernel's arguments `(Launch launch, u64 start)`. It must outlive any use of `address`."""

    def __init__(self, parameters: Sequence[int], start: int = 0) -> None:
        self._values = (ctypes.c_uint64 * (len(parameters) + 1))(*parameters, start)
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * 2)(first, first + 8 * len(parameters))
        self.address = ctypes.addressof(self._pointers)  # What both APIs call `kernelParams`.
