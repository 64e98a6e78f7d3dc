"""Allocates the arrays that a program returns, with little work and few page faults."""

import mmap
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.backends.cpu.memory import HUGE_PAGE_BYTES, aligned_empty, new_pages
from lumora.graph.dtypes import Array, DType

# From this size on, glibc's `malloc` may give freed memory back to the system. Each page of the
# next result would then fault, which can take longer than computing it.
_MIN_RECYCLED_BYTES = 128 << 10
_MAX_RECYCLED_BYTES = 256 << 20  # A larger result's memory is too much to keep while it is unused.


class _Block(NamedTuple):
    pages: mmap.mmap
    offset: int
    nbytes: int


class ResultMemory:
    """The memory of one output of a program. It reuses the pages of a result that has been freed.

    One spare is enough for a loop that holds each result until the next has been computed.
    """

    def __init__(self) -> None:
        self._spare: deque[_Block] = deque(maxlen=1)  # Its operations are atomic.

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """A function that gives a new uninitialised array at each call."""
        nbytes = prod(shape) * dtype.itemsize
        allocate = self._recycled if self.recycles(nbytes) else aligned_empty
        return partial(allocate, shape, dtype, nbytes)

    def recycles(self, nbytes: int) -> bool:
        return _MIN_RECYCLED_BYTES <= nbytes <= _MAX_RECYCLED_BYTES

    def _recycled(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or not nbytes <= block.nbytes <= 2 * nbytes:
            room = nbytes + nbytes // 4  # For a dynamic size to grow.
            # A caller may keep many results, so a small one does not get a whole huge page.
            block = _Block(*new_pages(room, min_huge_bytes=HUGE_PAGE_BYTES // 2), room)
        array: Array = np.ndarray(shape, dtype, block.pages, block.offset)
        # Its base is an mmap, not an array, so NumPy makes this array the base of every view.
        weakref.finalize(array, _give_back, weakref.ref(self._spare), block).atexit = False
        return array


def _give_back(owner: weakref.ref[deque[_Block]], block: _Block) -> None:
    if (spare := owner()) is not None:
        spare.append(block)
