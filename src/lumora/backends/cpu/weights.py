"""Packs weights into the layout that kernels read, and shares equal ones between programs.

Weights that come from a file are packed once, into the cache, and memory-mapped from there.
"""

import hashlib
import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np

from lumora.compiler.constants import origin_in_files
from lumora.compiler.ir import packing
from lumora.compiler.ir.buffers import Buffer, Panel
from lumora.compiler.ir.plan import ALIGNMENT
from lumora.graph import index as ix
from lumora.graph.dtypes import Array, DType, raw_bytes
from lumora.graph.node import Node
from lumora.storage import derived_weights, digest
from lumora.storage.mapping import mapped_file

_MAX_UNSHARED_BYTES = 1 << 16  # A weight this small is not worth a hash, or pages of its own.
_shared: WeakValueDictionary[Any, Array] = WeakValueDictionary()


def packed(panels: Mapping[Node, Panel | None]) -> dict[Node, Array]:
    """Copies of these weights as they are now, each in the layout that `panels` gives."""
    buffers = {x: Buffer("", x.dtype, x.shape, panel=panel) for x, panel in panels.items()}
    origins = {x: origin for x in buffers if (origin := origin_in_files(x.attr))}
    copies = {x: _shared_copy(x, buffer) for x, buffer in buffers.items() if x not in origins}
    if not origins:
        return copies
    # They all go into one file, so that it can be mapped with huge pages.
    order = sorted(origins, key=lambda x: repr((origins[x].key, buffers[x])))
    sizes = (buffers[x].nbytes + -buffers[x].nbytes % ALIGNMENT for x in order)
    *starts, end = accumulate(sizes, initial=0)

    def write(file: BinaryIO) -> None:
        for x, start in zip(order, starts, strict=True):
            file.seek(start)
            file.write(raw_bytes(_copy(x, buffers[x], np.zeros)))
        file.truncate(end)

    key = _packing_version(), [(origins[x].key, buffers[x]) for x in order], starts
    sources = [source for x in order for source in origins[x].sources]
    whole = derived_weights("weights", key, sources, write, large_pages=True)
    # Programs share one mapping, but not one of an altered file that has since been replaced.
    if (mapped := mapped_file(whole)) is not None:
        whole = _shared.setdefault((mapped.path, mapped.stamp), whole)
    return copies | {x: whole[start:] for x, start in zip(order, starts, strict=True)}


def huge_page_zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros on pages of their own, which are huge pages where the system has them."""
    pages = mmap.mmap(-1, max(prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, prod(shape)).reshape(shape)


@cache
def _packing_version() -> str:
    return digest(Path(packing.__file__).read_bytes())


def _copy(weight: Node, buffer: Buffer, zeros: Any) -> Array:
    out: Array = zeros(ix.concrete(buffer.stored_shape, {}), weight.dtype)
    packing.pack(weight.attr.array, buffer.panel, out)
    return out


def _shared_copy(weight: Node, buffer: Buffer) -> Array:
    if buffer.nbytes <= _MAX_UNSHARED_BYTES:
        return _copy(weight, buffer, np.zeros)
    copy = _copy(weight, buffer, huge_page_zeros)
    return _shared.setdefault(hashlib.sha1(raw_bytes(copy)).digest(), copy)
