"""The interface between the CUDA launcher and a device: NVIDIA's driver, AMD's, or the emulator."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from lumora.backends.gpu.backend import GpuDevice
from lumora.backends.gpu.hardware import (
    PRODUCER_BYTES,
    RESERVED_BYTES,
    VECTOR_BYTES,
    BulkCopy,
    Gpu,
    Mma,
)
from lumora.errors import LumoraError
from lumora.graph import DeviceArray, dtypes
from lumora.graph.node import AnyArray
from lumora.storage import digest
from lumora.storage.cache import cached_file

SOURCES = Path(__file__).parent
HEADER_FOLDERS = (SOURCES, SOURCES.with_name("hip"))
DEFAULT_STREAM = 0
HOPPER = 90  # The only compute capability that gets warpgroup MMAs and the ring of `ring.h`.
WARP_MMA = Mma("warp_mma", dtypes.HALVES, warps=1, max_columns=256)
GROUP_MMA = Mma("group_mma", dtypes.HALVES, warps=4, max_columns=256)
BLOCK_SIZES = (256, 128, 64)  # Whole warps, which can have a barrier to themselves.
BULK_COPIES = (
    BulkCopy("copy_rows", is_swizzled=False, max_rows=128),  # One instruction for each row.
    BulkCopy("copy_tensor", is_swizzled=True, max_rows=256),
)


def gpu_of(capability: int, multiprocessors: int, shared_bytes: int) -> Gpu:
    if capability != HOPPER:
        return Gpu(
            multiprocessors, shared_bytes - RESERVED_BYTES, (WARP_MMA,), block_sizes=BLOCK_SIZES
        )
    available = shared_bytes - RESERVED_BYTES - PRODUCER_BYTES
    return Gpu(
        multiprocessors,
        available,
        (GROUP_MMA, WARP_MMA),
        block_sizes=BLOCK_SIZES,
        bulk_copies=BULK_COPIES,
    )


@cache
def headers() -> dict[str, bytes]:
    """The content of each header that a kernel may include, by its file name."""
    return {x.name: x.read_bytes() for folder in HEADER_FOLDERS for x in sorted(folder.glob("*.h"))}


def cached_binary(source: str, suffix: str, tools: object, create: Callable[[Path], Any]) -> Path:
    """The compiled `source`. `create` writes it, unless these `tools` have done so before."""
    return cached_file("kernels", f"{digest(tools, headers(), source)}{suffix}", create)


class DeviceHandle:
    """A driver's handle, which is released once this object is garbage.

    `needs` is kept alive until the handle has been released.
    """

    def __init__(self, value: Any, release: Callable[[Any], object], needs: object = None) -> None:
        self.value = value

        def finalize(needs: object) -> None:
            with suppress(LumoraError):  # After a fork or a fault, there is nothing to release.
                release(value)

        weakref.finalize(self, finalize, needs).atexit = False


class BlockSize(NamedTuple):
    threads: int
    shared_bytes: int


class KernelFunction(NamedTuple):
    """A `__global__` function, with the size of its launch."""

    handle: Any
    module: object  # Keeps the function loaded.
    blocks: int  # No more than can be resident at once.
    block: BlockSize

    @property
    def configuration(self) -> tuple[Any, ...]:
        """The arguments with which each of a vendor's launch functions begins."""
        threads, shared_bytes = self.block
        return self.handle, self.blocks, 1, 1, threads, 1, 1, shared_bytes, DEFAULT_STREAM


class GraphNode(NamedTuple):
    """One kernel launch in a CUDA graph."""

    function: KernelFunction
    start: int  # The position of its step in the encoded plan.
    dependencies: Sequence[int]  # Earlier nodes.


class CudaDevice(GpuDevice, Protocol):
    """Work happens in the order in which it is asked for, as on one stream.

    `parameters` are the fields of `struct Launch` in `plan.h`.
    """

    dlpack_device: tuple[int, int]

    def build(self, source: str) -> Path: ...

    def load(self, binary: Path) -> Any:
        """A module, which stays loaded while something refers to it."""

    def global_address(self, module: Any, name: str) -> int: ...

    def function(self, module: Any, name: str, block: BlockSize) -> KernelFunction: ...

    def launch(self, function: KernelFunction, parameters: Sequence[int]) -> None:
        """A cooperative launch: all blocks are resident together."""

    def graph(self, nodes: Sequence[GraphNode], parameters: Sequence[int]) -> Callable[[], None]:
        """A function that launches these nodes."""

    def upload_async(self, address: int, array: dtypes.Array) -> None:
        """Uploads a few words, if possible without waiting. `array` may change afterwards."""
        self.upload(address, array)

    def keep_until_done(self, arrays: Sequence[object]) -> None:
        """Stops another library from reusing these arrays' memory while queued work reads it."""
        self.synchronize()

    def hold(self, array: AnyArray) -> DeviceArray:
        """Another library's array is used in place, if it is dense and aligned."""
        if isinstance(array, DeviceArray):
            if array.link is None:  # It belongs to another library.
                if array.device != self.dlpack_device:
                    raise LumoraError(f"an argument is on GPU {array.device[1]}: move it to GPU 0")
                array = replace(array, link=self)
            if array.strides is not None or array.address % VECTOR_BYTES:
                array = np.asarray(array)
        return super().hold(array)
