"""Weights in the layout that kernels read. Those from a file are packed once, and then mapped."""

import hashlib
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np

from lumora.backends.cpu.pages import allocate
from lumora.compiler.fusion import weight_layout
from lumora.compiler.ir.expr import Buffer, Panel
from lumora.compiler.planning.arena import ALIGNMENT
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.node import Node
from lumora.storage import SourceArray, derived_weights, digest, is_from_file, mapped_file

SMALL = 1 << 16  # Bytes that are not worth sharing, or pages of their own.
_shared: WeakValueDictionary[Any, Array] = WeakValueDictionary()


def packed(panels: Mapping[Node, Panel | None]) -> dict[Node, Array]:
    """Copies of these weights as they are now. Programs that find the same values share them."""
    buffers = {x: Buffer("", x.dtype, x.shape, panel=panel) for x, panel in panels.items()}
    inputs = {
        x: SourceArray(x.attr.array)
        for x in buffers
        if x.attr.array.size and is_from_file(x.attr.array)
    }
    copies = {x: _copy(x, buffer) for x, buffer in buffers.items() if x not in inputs}
    if not inputs:
        return copies
    # One file for all, so that it can lie on large pages.
    order = sorted(inputs, key=lambda x: repr((inputs[x].key, buffers[x])))
    sizes = (buffers[x].nbytes + -buffers[x].nbytes % ALIGNMENT for x in order)
    *starts, end = accumulate(sizes, initial=0)

    def write(file: BinaryIO) -> None:
        for x, start in zip(order, starts, strict=True):
            file.seek(start)
            file.write(_copy(x, buffers[x], share=False).reshape(-1).view(np.uint8).data)
        file.truncate(end)

    key = _packing_version(), [buffers[x] for x in order], starts
    ordered = [inputs[x] for x in order]
    whole = derived_weights("weights", key, ordered, write, large_pages=True)
    # Programs share one mapping, but not one of an altered file that has since been replaced.
    if (mapped := mapped_file(whole)) is not None:
        whole = _shared.setdefault((mapped.path, mapped.stamp), whole)
    return copies | {x: whole[start:] for x, start in zip(order, starts, strict=True)}


@cache
def _packing_version() -> str:
    return digest(Path(weight_layout.__file__).read_bytes())


def _copy(weight: Node, buffer: Buffer, share: bool = True) -> Array:
    shape, share = ix.concrete(buffer.stored_shape, {}), share and buffer.nbytes > SMALL
    out = allocate(shape, weight.dtype) if share else np.zeros(shape, weight.dtype)
    weight_layout.pack(weight.attr.array, buffer.panel, out)
    content = share and hashlib.sha1(out.reshape(-1).view(np.uint8).data).digest()
    return _shared.setdefault(content, out) if share else out
