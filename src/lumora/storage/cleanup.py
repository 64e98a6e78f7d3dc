"""Measuring and clearing the cache, and keeping it under its size limit.

The least recently used entries are evicted first. Tuning records cannot be made again, and so stay.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from lumora.errors import LumoraError
from lumora.storage import ownership
from lumora.storage.ownership import cache_folder
from lumora.storage.records_file import default_path, holds_records

_KINDS = (*ownership.REBUILDABLE, ownership.RECORDS)
_DEFAULT_LIMIT_GB = 32
_IN_USE_SECONDS = 3600  # A file this recent may be part of a program that is still being built.
_CHECK_EVERY_BYTES = 64 << 20  # A check lists the whole cache, which is too slow for every write.
_written: dict[Path, float] = {}  # For each cache folder, the bytes written since its last check.


def cache_usage() -> dict[str, int]:
    """The bytes that each kind of entry takes. Files that Lumora did not write do not count."""
    return {kind: sum(status.st_size for status in _entries(kind).values()) for kind in _KINDS}


def clear_cache(*, records: bool = False) -> None:
    """Delete what Lumora provably wrote to the folder. Tuning records stay, unless `records`."""
    for kind in _KINDS if records else ownership.REBUILDABLE:
        for path, status in _entries(kind).items():
            if path.name.startswith(".") and status.st_mtime > time.time() - _IN_USE_SECONDS:
                continue  # Another process may still be writing this temporary file.
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                remedy = "check the folder's permissions"
                raise LumoraError(f"cannot delete {path} ({error.strerror}): {remedy}") from error


def unproven_weights() -> dict[Path, int]:
    """For each folder, the bytes in files that may be an earlier release's cached weights.

    Nothing proves that Lumora wrote them, so only the user may delete them.
    """
    found = {}
    for folder in (cache_folder() / "weights", cache_folder() / "quantized"):
        files = ownership.regular_files(folder)
        if sizes := [files[path].st_size for path in files if ownership.has_old_name(path)]:
            found[folder] = sum(sizes)
    return found


def _entries(kind: str) -> dict[Path, os.stat_result]:
    """The files in one of the cache's subfolders that Lumora provably wrote."""
    files = ownership.regular_files(cache_folder() / kind)
    own = {*filter(ownership.is_signed, files), *ownership.old_entries(files)}
    if kind == ownership.RECORDS and default_path() in files and holds_records(default_path()):
        own.add(default_path())
    return {path: files[path] for path in own}


def note_write(folder: Path, nbytes: int) -> None:
    """Count a write to the cache, and evict if a check is due. A process's first write is due."""
    _written[folder] = _written.get(folder, math.inf) + nbytes
    if _written[folder] >= _CHECK_EVERY_BYTES:
        _evict(folder, _limit_bytes())
        _written[folder] = 0


def _limit_bytes() -> float:
    text = os.environ.get("LUMORA_CACHE_LIMIT", "").strip()
    with suppress(ValueError):
        if (gigabytes := float(text or _DEFAULT_LIMIT_GB)) >= 0:
            return gigabytes * 1e9
    raise LumoraError(f"LUMORA_CACHE_LIMIT must be a number of GB, not {text!r}")


def _evict(folder: Path, limit: float) -> None:
    """This is safe beside running programs: a mapping outlives the deletion of its file."""
    files: dict[Path, os.stat_result] = {}
    for kind in ownership.REBUILDABLE:
        files |= ownership.regular_files(folder / kind)
    entries = [path for path in files if ownership.is_signed(path)]
    excess = sum(files[path].st_size for path in entries) - limit
    # An earlier release's entries are never used, so they go first. They have to be read to be
    # recognised, so that is put off until they could take the cache over its limit.
    if excess + sum(files[path].st_size for path in files if ownership.has_old_name(path)) > 0:
        for path in list(ownership.old_entries(files)):
            with suppress(OSError):
                path.unlink()

    def last_used(path: Path) -> float:
        return max(files[path].st_atime, files[path].st_mtime)

    for path in sorted(entries, key=last_used):
        if excess <= 0 or last_used(path) > time.time() - _IN_USE_SECONDS:
            break
        with suppress(OSError):  # Another process may be doing the same.
            path.unlink()
            excess -= files[path].st_size
