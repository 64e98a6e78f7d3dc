"""The folder in which Lumora keeps kernels, plans, prepared weights and tuning records."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

__all__ = ["clear", "folder", "quantized_file", "usage"]

_KINDS = ("kernels", "plans", "weights", "quantized", "records")


def folder() -> Path:
    """`LUMORA_CACHE`, or the user's cache folder."""
    chosen = os.environ.get("LUMORA_CACHE") or platformdirs.user_cache_dir("lumora")
    return Path(chosen).expanduser().absolute()


def quantized_file(key: object, size: int, contents: Callable[[], Iterable[bytes]]) -> Path:
    """The file of `size` bytes kept under `repr(key)`, made from `contents()` unless whole."""
    from lumora import _store  # It imports this module.

    path = folder() / "quantized" / _store.digest(key)
    if not path.is_file() or path.stat().st_size != size:
        with _store.writing(path) as new, new.open("wb") as file:
            file.writelines(contents())
    return path


def usage() -> dict[str, int]:
    """The bytes that each kind of entry takes."""
    return {kind: sum(p.stat().st_size for p in (folder() / kind).glob("*")) for kind in _KINDS}


def clear() -> None:
    """Remove all that Lumora put in the folder, and nothing else."""
    for kind in _KINDS:
        if (folder() / kind).exists():
            shutil.rmtree(folder() / kind)
