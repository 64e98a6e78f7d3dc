"""The folder in which Lumora keeps kernels, plans, packed weights and tuning records."""

import os
import shutil
from pathlib import Path

import platformdirs

__all__ = ["clear", "folder", "usage"]

_KINDS = ("kernels", "plans", "weights", "records")


def folder() -> Path:
    """`LUMORA_CACHE`, or the user's cache folder."""
    chosen = os.environ.get("LUMORA_CACHE") or platformdirs.user_cache_dir("lumora")
    return Path(chosen).expanduser().absolute()


def usage() -> dict[str, int]:
    """The bytes that each kind of entry takes."""
    return {kind: sum(p.stat().st_size for p in (folder() / kind).glob("*")) for kind in _KINDS}


def clear() -> None:
    """Remove all that Lumora put in the folder, and nothing else."""
    for kind in _KINDS:
        if (folder() / kind).exists():
            shutil.rmtree(folder() / kind)
