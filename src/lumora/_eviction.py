"""Holding the cache to its limit. All but its tuning records can be made again."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from lumora.errors import LumoraError

_KINDS = ("kernels", "plans", "weights", "quantized")
_USUAL_GB = 32
_YOUNG_SECONDS = 3600  # Such a file may be part of a program that is still being built.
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
    files = []
    for path in (path for kind in _KINDS for path in (folder / kind).glob("*")):
        with suppress(OSError):  # Another process may be doing the same.
            status = path.stat()
            files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    excess = sum(size for _, size, _ in files) - limit
    for used, size, path in sorted(files):
        if excess <= 0 or used > time.time() - _YOUNG_SECONDS:
            break
        with suppress(OSError):
            path.unlink()
            excess -= size
