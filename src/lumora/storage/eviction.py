"""Holding the cache to its limit. All but its tuning records can be made again."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from lumora.errors import LumoraError
from lumora.storage import ownership

_USUAL_GB = 32
YOUNG_SECONDS = 3600  # Such a file may be part of a program that is still being built.
_BETWEEN_LOOKS = 64 << 20
_written: dict[Path, float] = {}


def note_write(folder: Path, nbytes: int) -> None:
    """The cache is measured at a process's first write, and then after each so many bytes."""
    _written[folder] = _written.get(folder, math.inf) + nbytes
    if _written[folder] >= _BETWEEN_LOOKS:
        _evict(folder, _limit())
        _written[folder] = 0


def _limit() -> float:
    text = os.environ.get("LUMORA_CACHE_LIMIT", "").strip()
    with suppress(ValueError):
        if (gigabytes := float(text or _USUAL_GB)) >= 0:
            return gigabytes * 1e9
    raise LumoraError(f"LUMORA_CACHE_LIMIT must be a number of GB, not {text!r}")


def _evict(folder: Path, limit: float) -> None:
    """A process that has mapped a file keeps it, even once it is removed."""
    files: dict[Path, os.stat_result] = {}
    for kind in ownership.REBUILDABLE:
        files |= ownership.regular_files(folder / kind)
    entries = [path for path in files if ownership.is_signed(path)]
    excess = sum(files[path].st_size for path in entries) - limit
    # An earlier release's entries are never used, so they go first. Proving them means reading
    # them, which waits until they could take the cache over its limit.
    if excess + sum(files[path].st_size for path in files if ownership.has_old_name(path)) > 0:
        for path in list(ownership.old_entries(files)):
            with suppress(OSError):
                path.unlink()

    def last_used(path: Path) -> float:
        return max(files[path].st_atime, files[path].st_mtime)

    for path in sorted(entries, key=last_used):
        if excess <= 0 or last_used(path) > time.time() - YOUNG_SECONDS:
            break
        with suppress(OSError):  # Another process may be doing the same.
            path.unlink()
            excess -= files[path].st_size
