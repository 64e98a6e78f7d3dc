"""Keeping the cache under its size limit, by deleting the least recently used entries.

Tuning records cannot be made again, and so are never evicted.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from lumora.errors import LumoraError
from lumora.storage import ownership

_DEFAULT_LIMIT_GB = 32
IN_USE_SECONDS = 3600  # A file this recent may be part of a program that is still being built.
_CHECK_EVERY_BYTES = 64 << 20  # A check lists the whole cache, which is too slow for every write.
_written: dict[Path, float] = {}  # For each cache folder, the bytes written since its last check.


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
        if excess <= 0 or last_used(path) > time.time() - IN_USE_SECONDS:
            break
        with suppress(OSError):  # Another process may be doing the same.
            path.unlink()
            excess -= files[path].st_size
