"""What a device provides: a printer, a builder and a launcher."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from lumora import _store
from lumora.errors import LumoraError
from lumora.graph.dtypes import Array, DType
from lumora.kernel.loops import Kernel
from lumora.kernel.schedule import Target
from lumora.plan.plan import Plan

# Takes the arrays of the open slots and the sizes. False means that an index was bad.
Launch = Callable[[Sequence[Array], Sequence[int]], bool]


class Limits(NamedTuple):
    """The most that a device was measured to do: reading memory, and float32 arithmetic."""

    bytes_per_second: float
    flops_per_second: float
    threads: int


class Backend(Protocol):
    name: str
    description: str
    fingerprint: str  # Changes with anything that could change a timing or a binary.
    target: Target

    def print(self, kernel: Kernel) -> str: ...

    def build(self, source: str) -> Path: ...

    def load(
        self,
        plan: Plan,
        binaries: Sequence[Path],
        scratch_bytes: int,
        memory: Sequence[Array | None],
    ) -> Launch: ...

    def limits(self) -> Limits: ...


@cache
def installed() -> dict[str, Any]:
    return {point.name: point for point in entry_points(group="lumora.devices")}


def open_backend(device: str, threads: int | None) -> Backend:
    if device not in installed():
        known = ", ".join([*installed(), "reference"])
        raise LumoraError(f"there is no device {device!r}: choose one of {known}")
    return installed()[device].load()(threads)


def machine_key(backend: Backend) -> str:
    """What a timing holds for: the hardware, its toolchain, and the rules and lowering in use."""
    return _store.digest(backend.fingerprint, _store.code_version("rewrite", "kernel", "backends"))


def prefer_large_pages(pages: mmap.mmap) -> mmap.mmap:
    with suppress(AttributeError, OSError):  # Not every system has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def allocate(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros on pages of their own."""
    pages = mmap.mmap(-1, max(prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    return np.frombuffer(prefer_large_pages(pages), dtype, prod(shape)).reshape(shape)
