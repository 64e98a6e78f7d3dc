"""Memory on large pages, where the system has them."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from lumora.graph.dtypes import Array, DType


def prefer_large_pages(pages: mmap.mmap) -> mmap.mmap:
    with suppress(AttributeError, OSError):  # Not every system has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def allocate(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros on pages of their own."""
    pages = mmap.mmap(-1, max(prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    return np.frombuffer(prefer_large_pages(pages), dtype, prod(shape)).reshape(shape)
