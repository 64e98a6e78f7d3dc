"""Weights in the layout that kernels read. Those from a file are packed once, and then mapped."""

import hashlib
import mmap
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lumora import _store
from lumora.backends.cpu.pages import allocate, prefer_large_pages
from lumora.backends.origin import origin
from lumora.cache import folder
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.node import Node
from lumora.kernel.layout import pack
from lumora.plan.arena import ALIGNMENT
from lumora.rewrite.expr import Buffer, Panel

SMALL = 1 << 16  # Bytes that are not worth sharing, or pages of their own.
_shared: WeakValueDictionary[Any, Array] = WeakValueDictionary()


def packed(panels: Mapping[Node, Panel | None]) -> dict[Node, Array]:
    """Copies of these weights as they are now. Programs that find the same values share them."""
    buffers = {x: Buffer("", x.dtype, x.shape, panel=panel) for x, panel in panels.items()}
    origins = {x: (place, b) for x, b in buffers.items() if (place := origin(x.attr.array))}
    copies = {x: _copy(x, buffer) for x, buffer in buffers.items() if x not in origins}
    if not origins:
        return copies
    # One file for all, so that it can lie on large pages.
    order = sorted(origins, key=lambda x: repr(origins[x]))
    path = folder() / "weights" / _store.digest([origins[x] for x in order])
    sizes = (buffers[x].nbytes + -buffers[x].nbytes % ALIGNMENT for x in order)
    *starts, end = accumulate(sizes, initial=0)
    if not path.is_file() or path.stat().st_size != end:
        with _store.writing(path) as new, new.open("wb") as file:
            for x, start in zip(order, starts, strict=True):
                file.seek(start)
                file.write(_copy(x, buffers[x], share=False).reshape(-1).view(np.uint8).data)
            file.truncate(end)
        _store.flush(path, uncache=True)
    whole = _shared.setdefault(path, _mapped(path))
    return copies | {x: whole[start:] for x, start in zip(order, starts, strict=True)}


def _copy(weight: Node, buffer: Buffer, share: bool = True) -> Array:
    shape, share = ix.concrete(buffer.stored_shape, {}), share and buffer.nbytes > SMALL
    out = allocate(shape, weight.dtype) if share else np.zeros(shape, weight.dtype)
    pack(weight.attr.array, buffer.panel, out)
    content = share and hashlib.sha1(out.reshape(-1).view(np.uint8).data).digest()
    return _shared.setdefault(content, out) if share else out


def _mapped(path: Path) -> Array:
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(prefer_large_pages(pages), np.uint8)
