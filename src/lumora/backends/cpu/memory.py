"""Memory for kernels: aligned for whole vectors, and on huge pages if it is large enough.

Small pages cost misses in the TLB, most of all in a virtual machine. They also fall unevenly on the
sets of the second-level cache, which then holds less.
"""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from lumora.compiler.ir.plan import ALIGNMENT
from lumora.graph.dtypes import Array, DType, uint8

HUGE_PAGE_BYTES = 2 << 20
MIN_PAGED_BYTES = HUGE_PAGE_BYTES // 8  # Less would waste too much of a huge page.
_DATA_OFFSET = object.__basicsize__  # NumPy's ABI has an array's address right after its header.
_pointer_at = ctypes.c_size_t.from_address


def aligned_empty(shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    """An array from the heap, whose pages are usually mapped already and so do not fault."""
    raw = np.empty(nbytes + ALIGNMENT, uint8)
    # `raw.ctypes.data` is the same address, but takes longer than all the rest.
    return np.ndarray(shape, dtype, raw, -_pointer_at(id(raw) + _DATA_OFFSET).value % ALIGNMENT)


def new_pages(nbytes: int, min_huge_bytes: int = MIN_PAGED_BYTES) -> tuple[mmap.mmap, int]:
    """A mapping of zeros, and the offset of `nbytes` in it. Only what is touched takes memory."""
    alignment = HUGE_PAGE_BYTES if nbytes >= min_huge_bytes else mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, nbytes + -nbytes % alignment + alignment, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages, -np.frombuffer(pages, uint8).ctypes.data % alignment


def zero_bytes(nbytes: int) -> Array:
    if nbytes >= MIN_PAGED_BYTES:
        return np.ndarray((nbytes,), uint8, *new_pages(nbytes))
    array = aligned_empty((nbytes,), uint8, nbytes)
    array.fill(0)
    return array
