"""The cache's keys and its small entries. Each has a checksum, so a damaged one is made again."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lumora.storage.atomic import atomic_write
from lumora.storage.ownership import cache_folder, signed_name


def digest(*parts: Any) -> str:
    """A cache key for values whose `repr` identifies them."""
    return hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=16).hexdigest()


@cache
def code_version(*packages: str) -> str:
    """A hash of the source in these folders or files of Lumora, such as `backends/cpu`."""
    roots = [Path(__file__).parents[1] / name for name in packages]
    files = [path for x in roots for path in ([x] if x.is_file() else sorted(x.rglob("*.*")))]
    return digest([hashlib.sha1(p.read_bytes()).digest() for p in files if p.suffix != ".pyc"])


def cache_entry(kind: str, key: str, suffix: str = "") -> Path:
    """The path of a cache entry. Its name proves that it is Lumora's to replace or delete."""
    return cache_folder() / kind / signed_name(key, suffix)


def _file_and_checksum(kind: str, name: str) -> tuple[Path, Path]:
    key, suffix = os.path.splitext(name)
    return cache_entry(kind, key, suffix), cache_entry(kind, key, f"{suffix}.sum")


def is_intact(kind: str, name: str) -> bool:
    """Whether the cache has the file that `cached_file` wrote under this name, unaltered."""
    path, checksum = _file_and_checksum(kind, name)
    with suppress(OSError):
        return checksum.read_bytes() == hashlib.sha1(path.read_bytes()).digest()
    return False


def cached_file(kind: str, name: str, create: Callable[[Path], object]) -> Path:
    """The path of a cached file. `create` writes it if it is missing or fails its checksum."""
    path, checksum = _file_and_checksum(kind, name)
    if is_intact(kind, name):
        return path
    with (
        atomic_write(checksum, has_checksum=True) as new_checksum,
        atomic_write(path, has_checksum=True) as new,
    ):
        create(new)
        new_checksum.write_bytes(hashlib.sha1(new.read_bytes()).digest())
    return path


def write_cached_json(path: Path, value: Any) -> Any:
    """Store `value` with a checksum, and return it as `read_cached_json` will."""
    value = json.loads(json.dumps(value))
    with atomic_write(path, has_checksum=True) as new:
        new.write_text(json.dumps([digest(path.name, value), value]), encoding="utf-8")
    return value


def read_cached_json(path: Path) -> Any:
    """None if the file is missing, or is not what `write_cached_json` wrote under this name."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, value = json.loads(path.read_bytes())
        return value if checksum == digest(path.name, value) else None
    return None
