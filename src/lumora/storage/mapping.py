"""Memory-mapping files, and identifying the weights in them without reading them at every start.

A mapped file is identified by a checksum of the bytes that were mapped, whatever has since become
of its path. The checksum is cached under the inode, size and times of the descriptor that was
opened. These include the change time, which every write advances and no program can set back.
"""

import fcntl
import hashlib
import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.storage.atomic import flush
from lumora.storage.cache import cache_entry, digest, read_cached_json, write_cached_json

_PIECE_BYTES = 4 << 20  # Pieces are hashed in parallel. Another size gives other checksums.
_FAULT_AROUND_BYTES = 2 << 20  # A page fault may map this much, including released pages.
_TICK_NS = 10_000_000  # The kernel's clock for file times advances at least this often.
_F_GET_SEALS = 1034  # From Linux's fcntl.h. Not every build of Python has the name.


class FileStamp(NamedTuple):
    """What `stat` says of one version of a file."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class MappedFile(mmap.mmap):
    """A read-only mapping, with its file's path, and the file's `stamp` when it was opened."""

    path: Path
    stamp: FileStamp
    _has_reliable_times: bool
    _checksum: str | None = None
    _checked_at: FileStamp | None = None

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb") as file:
            stamp = FileStamp.of(os.fstat(file.fileno()))
            mapped = cls(file.fileno(), stamp.size, access=mmap.ACCESS_READ)
            mapped.path, mapped.stamp = path.resolve(), stamp
            mapped._has_reliable_times = _has_reliable_times(file, stamp)
        return mapped

    def array(self) -> NDArray[np.uint8]:
        return np.ndarray((len(self),), np.uint8, self)

    def checksum(self) -> str:
        """The checksum of the whole file. Raises if the file was modified after it was opened."""
        now = self._stamp_at_path()
        if self._checksum is None or now != self._checked_at:
            self._update_checksum(now)
        assert self._checksum is not None
        return self._checksum

    def check_unmodified(self) -> None:
        """Raise if the file was modified. It is read again, unless its times prove otherwise."""
        if not self._times_prove_unchanged():
            self._update_checksum(self._stamp_at_path())

    def _update_checksum(self, now: FileStamp | None) -> None:
        """Find the checksum, and compare it with any that is known for the file as opened."""
        if self.size() != len(self):  # Reading past the end of a shortened file would crash.
            raise self._modified()
        expected = self._checksum or read_cached_json(_entry("checksum", [self._stamp_key()]))
        if expected is None and self._is_rewritten(now):
            raise self._modified()
        found = expected if expected and self._times_prove_unchanged() else self._read_checksum()
        if expected not in (None, found):
            raise self._modified()
        self._checksum, self._checked_at = found, now

    def _is_rewritten(self, now: FileStamp | None) -> bool:
        """Whether it was written in place. Replacing or deleting it leaves the mapping intact."""
        if now is None or now.inode != self.stamp.inode:
            return False
        return now.modified_ns != self.stamp.modified_ns

    def _read_checksum(self) -> str:
        self._expose_later_writes()
        found = checksum(self.array())
        if self._times_prove_unchanged():
            with suppress(LumoraError):  # A cache that cannot be written only costs time.
                write_cached_json(_entry("checksum", [self._stamp_key()]), found)
        return found

    def _expose_later_writes(self) -> None:
        """Make sure that any write from now on advances the file's change time."""
        if not self._times_prove_unchanged():
            return
        # A writable mapping updates the times only when it writes to a clean page.
        with suppress(OSError):
            flush(self.path)
        # Two writes within one tick of the clock get the same time.
        if abs(time.time_ns() - self.stamp.changed_ns) < 2 * _TICK_NS:
            time.sleep(2 * _TICK_NS / 1e9)

    def _times_prove_unchanged(self) -> bool:
        """Whether the file's times prove that it is as it was when it was opened."""
        return self._has_reliable_times and self._stamp_at_path() == self.stamp

    def _stamp_at_path(self) -> FileStamp | None:
        try:
            return FileStamp.of(self.path.stat())
        except OSError:
            return None

    def _stamp_key(self) -> tuple[str, FileStamp]:
        # The path stands in for the device, whose number can change with each mount.
        return str(self.path), self.stamp

    def _modified(self) -> LumoraError:
        return LumoraError(f"{self.path} was modified after it was loaded: load it again")


def _entry(what: object, versions: list[Any]) -> Path:
    """Where the cache keeps `what` for these versions of some files."""
    return cache_entry("checksums", digest(what, versions), ".json")


def _has_reliable_times(file: BinaryIO, stamp: FileStamp) -> bool:
    """Whether every write to this file will advance its change time."""
    # File systems with coarse times, such as FAT, SquashFS and SSHFS, mostly have no change time.
    if stamp.changed_ns % _TICK_NS == 0:
        return False
    if sys.platform == "linux":
        # Only tmpfs and hugetlbfs have seals. There a write through a mapping may leave no trace.
        with suppress(OSError):
            fcntl.fcntl(file, _F_GET_SEALS)
            return False
    return True


def cached_from_files(what: object, files: list[MappedFile], derive: Callable[[], Any]) -> Any:
    """The JSON value that `derive` computes from `files`, cached as `what` until they change."""
    versions = [x._stamp_key() if x._times_prove_unchanged() else x.checksum() for x in files]
    if (value := read_cached_json(_entry(what, versions))) is not None:
        return value
    for file in files:
        file._expose_later_writes()
    value = json.loads(json.dumps(derive()))  # As a later start will read it.
    for file in files:
        file.check_unmodified()
    if all(file._stamp_at_path() == file.stamp for file in files):
        with suppress(LumoraError):  # A cache that cannot be written only costs time.
            write_cached_json(_entry(what, versions), value)
    return value


def map_file(path: Path) -> NDArray[np.uint8]:
    """The bytes of a file, read-only. `file_origin` can identify every view of them."""
    return MappedFile.open(path).array() if path.stat().st_size else np.empty(0, np.uint8)


def base_array(array: NDArray[Any]) -> NDArray[Any]:
    """The array that this one is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def mapped_file(array: NDArray[Any]) -> MappedFile | None:
    """The mapping that an array is a view of, if Lumora made it."""
    base = base_array(array).base
    return base if isinstance(base, MappedFile) else None


def release_pages(array: NDArray[Any]) -> None:
    """Drop a mapped array's pages from resident memory. Another read maps them again."""
    if (file := mapped_file(array)) is None or not array.size:
        return
    start, end = (x - base_array(array).ctypes.data for x in np.lib.array_utils.byte_bounds(array))
    start -= start % _FAULT_AROUND_BYTES
    with suppress(OSError):  # Pages that are locked in memory stay.
        file.madvise(mmap.MADV_DONTNEED, start, end - start)


def is_from_file(array: NDArray[Any]) -> bool:
    """Whether this is a view of a read-only mapping, made by Lumora or by `np.memmap`."""
    whole = base_array(array)
    return mapped_file(whole) is not None or (isinstance(whole, np.memmap) and whole.mode == "r")


def file_origin(array: NDArray[Any]) -> tuple[Any, ...] | None:
    """Which bytes of which file an array shows, if Lumora mapped that file."""
    if (file := mapped_file(array)) is None:
        return None
    return file.checksum(), array.ctypes.data - base_array(array).ctypes.data, array.strides


def checksum(array: NDArray[Any]) -> str:
    """SHA-256 of the SHA-256 of each piece, which lets all cores share the work."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    starts = range(0, len(data), _PIECE_BYTES)

    def hash_piece(start: int) -> bytes:
        piece = data[start : start + _PIECE_BYTES]
        found = hashlib.sha256(piece.data).digest()
        release_pages(piece)
        return found

    pieces: Iterable[bytes] = map(hash_piece, starts)
    if len(starts) > 1:
        from concurrent.futures import ThreadPoolExecutor  # A warm start does without it.

        with ThreadPoolExecutor() as pool:
            pieces = list(pool.map(hash_piece, starts))
    return hashlib.sha256(b"".join(pieces)).hexdigest()
