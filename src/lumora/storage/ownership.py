"""The cache's folder, and which files there Lumora provably wrote. It never changes the others.

`LUMORA_CACHE` may name a folder that also holds the user's files, so neither a subfolder nor a
name that looks like a hash proves anything. Instead each entry's name contains a hash of the rest
of that name, which no other file has by accident. The proof survives damage to the contents.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

# The subfolders whose entries can be made again. Tuning records cannot.
REBUILDABLE = ("kernels", "plans", "weights", "quantized", "imported", "checksums")
RECORDS = "records"

_SIGNED = re.compile(r"(.+)-lumora-[0-9a-f]{16}(.*)")
_UNSIGNED = re.compile(r"[0-9a-f]{32}(\.\w+)?")  # How earlier releases named their entries.
_JSON_START = re.compile(rb'\["[0-9a-f]{32}", ')
_SHA1_BYTES = 20


def cache_folder() -> Path:
    """`LUMORA_CACHE`, or the user's cache folder."""
    chosen = os.environ.get("LUMORA_CACHE") or platformdirs.user_cache_dir("lumora")
    return Path(chosen).expanduser().absolute()


def signed_name(stem: str, suffix: str = "") -> str:
    """`STEM-lumora-SIGNATURE`, and then the suffix."""
    signature = hashlib.blake2b(os.fsencode(f"{stem}/{suffix}"), digest_size=8, person=b"lumora")
    return f"{stem}-lumora-{signature.hexdigest()}{suffix}"


def is_signed(path: Path) -> bool:
    parts = _SIGNED.fullmatch(path.name)
    return parts is not None and signed_name(parts[1], parts[2]) == path.name


def has_old_name(path: Path) -> bool:
    """Whether an earlier release may have written this file. Only `old_entries` can prove it."""
    return _UNSIGNED.fullmatch(path.name) is not None


def regular_files(folder: Path) -> dict[Path, os.stat_result]:
    """The files directly in `folder`. Lumora makes no links or subfolders there."""
    files = {}
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for path in folder.iterdir():
            with suppress(FileNotFoundError):  # Another process may be deleting it.
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    files[path] = status
    return files


def old_entries(files: dict[Path, os.stat_result]) -> Iterator[Path]:
    """Those of these files that an earlier release wrote, as their checksums prove.

    Its packed and quantised weights had no checksum, so they cannot be told from a user's.
    """
    for path in files:
        if not has_old_name(path) and path.parts[-2:] != (RECORDS, "import.json"):
            continue
        checksum = path.with_suffix(".sum")
        with suppress(OSError, ValueError, RecursionError):
            if _is_checked_json(path):
                yield path
            elif checksum in files and files[checksum].st_size == _SHA1_BYTES:
                with path.open("rb") as file:
                    found = hashlib.file_digest(file, "sha1").digest()
                if found == checksum.read_bytes():
                    yield from (path, checksum)


def _is_checked_json(path: Path) -> bool:
    """Whether this is `[checksum, value]` as earlier releases wrote it, and the two agree."""
    with path.open("rb") as file:
        if not _JSON_START.match(file.read(64)):
            return False
    checksum, value = json.loads(path.read_bytes())
    signed = repr((path.name, value)).encode(errors="surrogatepass")
    return bool(checksum == hashlib.blake2b(signed, digest_size=16).hexdigest())
