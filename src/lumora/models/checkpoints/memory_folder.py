"""Lets a model that is one file be read as if it were a checkpoint's folder."""

from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any


def memory_folder(path: Path, files: Mapping[str, bytes]) -> Path:
    """A folder whose paths, such as `model.lumora/config.json`, read `files` from memory."""

    class MemoryPath(PosixPath):
        def is_file(self, **options: Any) -> bool:
            return self.relative_to(path).as_posix() in files

        exists = is_file

        def read_bytes(self) -> bytes:
            return files[self.relative_to(path).as_posix()]

    return MemoryPath(path)
