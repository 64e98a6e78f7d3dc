"""The files of a built folder, and replacing a folder atomically and safely."""

import ctypes
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumora.built.standalone import DESCRIPTION, FILES, FORMAT, LIBRARY
from lumora.errors import LumoraError
from lumora.storage import flush, write_errors_explained

HEADER, MODULE, WEIGHTS = "model.h", "model.py", "weights.bin"
_BUILT_FILES = {DESCRIPTION, FILES, HEADER, LIBRARY, MODULE, WEIGHTS, "__pycache__"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # From Linux's headers.


def check_replaceable(folder: Path) -> None:
    """Raises unless the folder is missing, is empty, or holds nothing but an earlier build."""
    if folder.is_dir() and folder.samefile("."):
        raise LumoraError("building would replace the working folder: name another, as in -o built")
    if not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        is_built, listed = description["format"] == FORMAT, set(description["files"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        is_built, listed = False, set()
    if not is_built:
        raise LumoraError(f"{folder} exists, and is not a built folder: choose another place")
    side_files = (x for x in (folder / FILES).rglob("*") if not x.is_dir())
    added = [x for x in folder.iterdir() if x.name not in _BUILT_FILES]
    added += [x for x in side_files if x.relative_to(folder / FILES).as_posix() not in listed]
    if added:
        raise LumoraError(f"building again would delete {min(added)}: move it, or build elsewhere")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A temporary folder that takes the place of `folder` unless the block raises."""
    check_replaceable(folder)
    temporary = folder.with_name(f".lumora-{uuid.uuid4().hex}")
    with write_errors_explained(folder):
        temporary.mkdir()
        try:
            yield temporary
            for path in [*temporary.rglob("*"), temporary]:
                flush(path, uncache=True)
            check_replaceable(folder)  # A search may have taken minutes.
            if folder.exists():
                _exchange(temporary, folder)
            else:
                temporary.rename(folder)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def _exchange(new: Path, old: Path) -> None:
    """Swaps two folders, atomically if the system can. Otherwise `old` is missing for a moment."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and not rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        return
    aside = old.rename(new.with_name(f"{new.name}-old"))
    try:
        new.rename(old)
    except OSError:
        aside.rename(old)
        raise
    aside.rename(new)
