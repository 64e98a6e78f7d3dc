"""Telling weights apart without reading them."""

import os
from contextlib import suppress
from typing import Any

import numpy as np

from lumora.graph.dtypes import Array


def origin(array: Array) -> tuple[Any, ...] | None:
    """Which bytes of which file a read-only mapped array shows. Hashing them would read them."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and root.mode == "r" and root.filename and array.size:
        with suppress(OSError):
            file = os.stat(root.filename)
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return (
                str(root.filename),
                file.st_ino,
                file.st_size,
                file.st_mtime_ns,
                offset,
                array.strides,
            )
    return None
