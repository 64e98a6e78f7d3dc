"""Weights in the layout that kernels read. Those from a file are packed once, and then mapped."""

import hashlib
import os
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lumora import _store
from lumora.cache import folder
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.kernel.layout import pack
from lumora.plan.backend import allocate
from lumora.rewrite.expr import Buffer, Panel

SMALL = 1 << 16  # Bytes that are quicker to pack again than to find.
_shared: WeakValueDictionary[Any, Array] = WeakValueDictionary()


def packed(array: Array, panel: Panel | None) -> Array:
    """A copy of `array` as it is now. Programs that find the same values share one."""
    shape = ix.concrete(Buffer("", array.dtype, array.shape, panel=panel).stored_shape, {})
    origin = _origin(array) if array.nbytes > SMALL else None
    if origin is None:
        out = allocate(shape, array.dtype) if array.nbytes > SMALL else np.zeros(shape, array.dtype)
        pack(array, panel, out)
        return _shared.setdefault(_content(out), out) if array.nbytes > SMALL else out
    name = _store.digest(origin, array.shape, array.strides, array.dtype, panel)
    path = folder() / "weights" / name
    if (known := _shared.get(path)) is None:
        known = _shared[path] = _mapped(path, array, panel, shape)
    return known


def _content(array: Array) -> tuple[Any, ...]:
    return array.shape, array.dtype, hashlib.sha1(array.reshape(-1).view(np.uint8).data).digest()


def _origin(array: Array) -> tuple[Any, ...] | None:
    """Which bytes of which file a read-only mapped array shows. Hashing them would read them."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and root.mode == "r" and root.filename:
        with suppress(OSError):
            file = os.stat(root.filename)
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return str(root.filename), file.st_ino, file.st_size, file.st_mtime_ns, offset
    return None


def _mapped(path: Path, array: Array, panel: Panel | None, shape: tuple[int, ...]) -> Array:
    if not path.is_file() or path.stat().st_size != prod(shape) * array.itemsize:
        out = np.zeros(shape, array.dtype)
        pack(array, panel, out)
        with _store.writing(path) as new:
            new.write_bytes(out.reshape(-1).view(np.uint8).data)
    return np.memmap(path, np.uint8, "r")
