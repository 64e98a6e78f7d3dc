"""The cache's large files: weights that are packed, quantised or rearranged once, then mapped."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.storage import mapping
from lumora.storage.atomic import atomic_write, flush
from lumora.storage.cache import cache_entry, digest, read_cached_json, write_cached_json


class SourceArray:
    """An array that a cached file is made from. Equal `key`s mean equal arrays."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        # Nothing proves which file a user's own mapping shows, so its bytes are read.
        contents = mapping.file_origin(array) or mapping.checksum(array)
        self.key = contents, array.dtype.name, array.shape


def derived_weights(
    kind: str,
    key: object,
    inputs: Sequence[SourceArray],
    write: Callable[[BinaryIO], object],
    *,
    large_pages: bool = False,
) -> NDArray[np.uint8]:
    """The bytes that `write` computes from `inputs`, mapped from the cache's subfolder `kind`.

    `write` runs only if the entry for `key` and `inputs` is missing or altered.
    """
    path = cache_entry(kind, digest(key, [x.key for x in inputs]))
    if (found := map_if_intact(path, large_pages=large_pages)) is not None:
        return found
    with atomic_write(path) as new:
        with new.open("wb") as file:
            write(file)
        _check_unchanged(inputs)
    if large_pages:
        flush(path, uncache=True)
    return seal(path, large_pages=large_pages)


def seal(path: Path, *, large_pages: bool = False) -> NDArray[np.uint8]:
    """Record the checksum of an entry that was just written, and map it."""
    data = _map(path, large_pages)
    write_cached_json(_seal_path(path), _checksum(data))
    return data


def map_if_intact(path: Path, *, large_pages: bool = False) -> NDArray[np.uint8] | None:
    """None if the entry is missing, or its bytes are not those that were sealed."""
    if (expected := read_cached_json(_seal_path(path))) is not None:
        with suppress(OSError, ValueError, LumoraError):
            data = _map(path, large_pages)
            if _checksum(data) == expected:
                return data
    return None


def _seal_path(path: Path) -> Path:
    return cache_entry("checksums", digest("seal", path.name), ".json")


def _map(path: Path, large_pages: bool) -> NDArray[np.uint8]:
    data = mapping.map_file(path)
    if large_pages and (file := mapping.mapped_file(data)) is not None:
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            file.madvise(mmap.MADV_HUGEPAGE)
    return data


def _checksum(data: NDArray[np.uint8]) -> str:
    file = mapping.mapped_file(data)
    return mapping.checksum(data) if file is None else file.checksum()


def _check_unchanged(inputs: Sequence[SourceArray]) -> None:
    """What was made from changing inputs must not be stored under the key of their old values."""
    for file in {mapping.mapped_file(x.array) for x in inputs}:
        if file is not None:
            file.check_unmodified()
    if any(SourceArray(x.array).key != x.key for x in inputs):
        raise LumoraError("a file of weights was modified while it was being read: try again")
