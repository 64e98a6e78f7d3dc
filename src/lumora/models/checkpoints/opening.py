"""Telling an exported model from a checkpoint."""

import os

from lumora.models.checkpoints.source import Source

_MARK = b'"format":"lumora"'


def is_exported(name_or_path: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(name_or_path)
    if path.endswith(".lumora"):
        return not os.path.isdir(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return _MARK in file.read(64)


def open_source(name_or_path: str | os.PathLike[str]) -> Source:
    if isinstance(name_or_path, Source):
        return name_or_path
    if not is_exported(name_or_path):
        return Source(name_or_path)
    from lumora.formats import Archive  # A checkpoint starts without these.
    from lumora.models.checkpoints.packed import PackedSource

    return PackedSource(Archive(name_or_path))
