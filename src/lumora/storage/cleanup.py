"""Measuring and clearing the cache, for `lumora cache`."""

import os
import time
from pathlib import Path

from lumora.errors import LumoraError
from lumora.storage import ownership
from lumora.storage.eviction import IN_USE_SECONDS
from lumora.storage.location import cache_folder
from lumora.storage.records_file import default_path, holds_records

_KINDS = (*ownership.REBUILDABLE, ownership.RECORDS)


def cache_usage() -> dict[str, int]:
    """The bytes that each kind of entry takes. Files that Lumora did not write do not count."""
    return {kind: sum(status.st_size for status in _entries(kind).values()) for kind in _KINDS}


def clear_cache(*, records: bool = False) -> None:
    """Delete what Lumora provably wrote to the folder. Tuning records stay, unless `records`."""
    for kind in _KINDS if records else ownership.REBUILDABLE:
        for path, status in _entries(kind).items():
            if path.name.startswith(".") and status.st_mtime > time.time() - IN_USE_SECONDS:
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
