"""Packs weights into the layout that kernels read, and shares equal ones between programs.

Weights that come from a file are packed once, into the cache, and memory-mapped from there.
"""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from lumora.backends.cpu.memory import zero_bytes
from lumora.compiler.constants import origin_in_files
from lumora.compiler.ir import packing
from lumora.compiler.ir.buffers import Buffer, Panel
from lumora.compiler.ir.plan import ALIGNMENT
from lumora.graph import index as ix
from lumora.graph.dtypes import Array, raw_bytes
from lumora.graph.node import Node
from lumora.storage import derived_weights, digest, release_pages
from lumora.storage.mapping import mapped_file

_MAX_UNSHARED_BYTES = 1 << 16  # A weight this small is not worth a hash.
_BLOCK_BYTES = 32 << 20  # One shared weight keeps all of its block alive, so blocks are small.
_shared: WeakValueDictionary[Any, Array] = WeakValueDictionary()


def packed(panels: Mapping[Node, Panel | None]) -> dict[Node, Array]:
    """Copies of these weights as they are now, each in the layout that `panels` gives."""
    buffers = {x: Buffer("", x.dtype, x.shape, panel=panel) for x, panel in panels.items()}
    origins = {x: origin for x in buffers if (origin := origin_in_files(x.attr))}
    in_memory = {x: buffer for x, buffer in buffers.items() if x not in origins}
    small = {x: buffer for x, buffer in in_memory.items() if buffer.nbytes <= _MAX_UNSHARED_BYTES}
    large = {x: buffer for x, buffer in in_memory.items() if x not in small}
    copies = _copies(small, share=False) | _copies(large, share=True)
    if not origins:
        return copies
    # They all go into one file, so that it can be mapped with huge pages.
    order = sorted(origins, key=lambda x: repr((origins[x].key, buffers[x])))
    sizes = (_padded(buffers[x].nbytes) for x in order)
    *starts, end = accumulate(sizes, initial=0)

    def write(file: BinaryIO) -> None:
        lock = Lock()

        def write_one(x: Node, start: int) -> None:
            # Not `np.zeros`: `malloc` would keep that memory for this thread when it is freed.
            data = raw_bytes(_pack_into(zero_bytes(buffers[x].nbytes), x, buffers[x]))
            for source in origins[x].sources:  # Kernels will read only the packed copy.
                release_pages(source.array)
            with lock:
                file.seek(start)
                file.write(data)

        # One weight is packed while the one before it is written.
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(write_one, order, starts))
        file.truncate(end)

    key = _packing_version(), [(origins[x].key, buffers[x]) for x in order], starts
    sources = [source for x in order for source in origins[x].sources]
    whole = derived_weights("weights", key, sources, write, large_pages=True)
    # Programs share one mapping, but not one of an altered file that has since been replaced.
    if (mapped := mapped_file(whole)) is not None:
        whole = _shared.setdefault((mapped.path, mapped.stamp), whole)
    return copies | {x: whole[start:] for x, start in zip(order, starts, strict=True)}


@cache
def _packing_version() -> str:
    return digest(Path(packing.__file__).read_bytes())


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _pack_into(zeros: Array, weight: Node, buffer: Buffer) -> Array:
    out = zeros[: buffer.nbytes].view(weight.dtype).reshape(ix.concrete(buffer.stored_shape, {}))
    packing.pack(weight.attr.array, buffer.panel, out)
    return out


def _copies(buffers: Mapping[Node, Buffer], share: bool) -> dict[Node, Array]:
    """Packed copies, side by side to fill huge pages. With `share`, equal ones are stored once."""
    free, copies, left = zero_bytes(0), {}, sum(_padded(x.nbytes) for x in buffers.values())
    for weight, buffer in buffers.items():
        if len(free) < buffer.nbytes:
            free = zero_bytes(max(min(left, _BLOCK_BYTES), buffer.nbytes))
        left -= _padded(buffer.nbytes)
        copy = copies[weight] = _pack_into(free, weight, buffer)
        if share:
            copies[weight] = _shared.setdefault(hashlib.sha1(raw_bytes(copy)).digest(), copy)
        if copies[weight] is copy:
            free = free[_padded(buffer.nbytes) :]
        else:
            free[: buffer.nbytes] = 0
    return copies
