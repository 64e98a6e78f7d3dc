"""What the launcher needs of a device, whether real or emulated."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lumora.backends.gpu.hardware import RESERVED_BYTES, Gpu, Mma
from lumora.graph.device_array import DeviceArray, Link
from lumora.graph.dtypes import HALVES, Array, DType

HEADERS = Path(__file__).parent
WARP_MMA = Mma("warp_mma", HALVES, warps=1, most_columns=256)
GROUP_MMA = Mma("group_mma", HALVES, warps=4, most_columns=256)


def gpu_of(capability: int, multiprocessors: int, shared_bytes: int) -> Gpu:
    """Products by groups of warps exist on compute capability 9.0 alone."""
    mmas = (GROUP_MMA, WARP_MMA) if capability == 90 else (WARP_MMA,)
    return Gpu(multiprocessors, shared_bytes - RESERVED_BYTES, mmas)


@cache
def headers() -> dict[str, bytes]:
    """By the names under which they are included. Those of HIP's dialect lie with its back end."""
    paths = [*sorted(HEADERS.glob("*.h")), *sorted(HEADERS.with_name("hip").glob("*.h"))]
    return {path.name: path.read_bytes() for path in paths}


def kernel_arguments(parameters: Sequence[int], start: int) -> tuple[Any, Any]:
    """The values of a kernel's two parameters, and the addresses of each."""
    words = (ctypes.c_uint64 * (len(parameters) + 1))(*parameters, start)
    address = ctypes.addressof(words)
    return words, (ctypes.c_void_p * 2)(address, address + 8 * len(parameters))


class Entry(NamedTuple):
    """A function of a module, and the most blocks of it that can be resident at once."""

    function: Any
    blocks: int
    shared_bytes: int


class Node(NamedTuple):
    """One launch in a graph: where its step begins, and the earlier nodes that it waits for."""

    entry: Entry
    start: int
    after: Sequence[int]


class Module(Protocol):
    def facts(self, count: int) -> list[int]:
        """The start of `lumora_facts`."""

    def entry(self, name: str, shared_bytes: int) -> Entry: ...


class Device(Link, Protocol):
    """Everything that it is asked to do happens in order. `parameters` are those of `Launch`."""

    description: str
    fingerprint: str
    gpu: Gpu
    place: tuple[int, int]  # As DLPack names it.

    def build(self, source: str) -> Path: ...

    def load(self, binary: Path) -> Module: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray: ...

    def send(self, address: int, array: Array) -> None:
        """Upload a few words, without waiting for the device. `array` may change afterwards."""

    def launch(self, entry: Entry, parameters: Sequence[int]) -> None:
        """All blocks are resident together."""

    def graph(self, nodes: Sequence[Node], parameters: Sequence[int]) -> Callable[[], None]: ...

    def seconds(self, launches: Callable[[], object]) -> float: ...

    def keep_until_done(self, arrays: Sequence[object]) -> None:
        """Another library must not reuse or overwrite their memory while the work so far runs."""
