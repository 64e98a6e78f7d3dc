"""Allocates the arrays that a program returns, with little work and few page faults."""

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod

import numpy as np

from lumora.compiler.ir.plan import ALIGNMENT
from lumora.graph.dtypes import Array, DType, uint8

# From this size on, glibc's `malloc` may give freed memory back to the system. Each page of the
# next result would then fault, which can take longer than computing it.
_MIN_RECYCLED_BYTES = 128 << 10
_MAX_RECYCLED_BYTES = 256 << 20  # A larger result's memory is too much to keep while it is unused.
_DATA_OFFSET = object.__basicsize__  # NumPy's ABI has an array's address right after its header.
_pointer_at = ctypes.c_size_t.from_address


def aligned_empty(shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    raw = np.empty(nbytes + ALIGNMENT, uint8)
    # `raw.ctypes.data` is the same address, but takes longer than all the rest.
    return np.ndarray(shape, dtype, raw, -_pointer_at(id(raw) + _DATA_OFFSET).value % ALIGNMENT)


class ResultMemory:
    """The memory of one output of a program. It reuses the pages of a result that has been freed.

    One spare is enough for a loop that holds each result until the next has been computed.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=1)  # Its operations are atomic.

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """A function that gives a new uninitialised array at each call."""
        nbytes = prod(shape) * dtype.itemsize
        allocate = self._recycled if self.recycles(nbytes) else aligned_empty
        return partial(allocate, shape, dtype, nbytes)

    def recycles(self, nbytes: int) -> bool:
        return _MIN_RECYCLED_BYTES <= nbytes <= _MAX_RECYCLED_BYTES

    def _recycled(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
        try:
            pages = self._spare.pop()
        except IndexError:
            pages = None
        if pages is None or not nbytes <= len(pages) <= 2 * nbytes:
            pages = _new_pages(nbytes + nbytes // 4)  # With room for a dynamic size to grow.
        array: Array = np.ndarray(shape, dtype, pages)
        # The array's base is no array, so each view of it keeps this very object alive.
        weakref.finalize(array, _give_back, weakref.ref(self._spare), pages).atexit = False
        return array


def _give_back(owner: weakref.ref[deque[mmap.mmap]], pages: mmap.mmap) -> None:
    if (spare := owner()) is not None:
        spare.append(pages)


def _new_pages(nbytes: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a result") from error
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
