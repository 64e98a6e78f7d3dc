"""Writing files atomically: a reader sees the old file or the whole new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumora.errors import LumoraError
from lumora.storage.cleanup import note_write
from lumora.storage.ownership import cache_folder, signed_name


@contextmanager
def write_errors_explained(path: Path) -> Iterator[None]:
    """Create the folder of `path`, and turn a failure to write there into a clear error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        in_cache = cache_folder() in path.parents
        remedy = "set LUMORA_CACHE to a writable folder" if in_cache else "choose another place"
        raise LumoraError(f"cannot write to {path.parent} ({error.strerror}): {remedy}") from error


@contextmanager
def atomic_write(path: Path, *, has_checksum: bool = False) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` if the block raises no exception.

    The file is flushed to disk first. With `has_checksum` that is skipped, since its readers
    detect an incomplete file and make it again.
    """
    temporary = path.with_name(signed_name(f".{uuid.uuid4().hex}", path.suffix))
    with write_errors_explained(path):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise LumoraError(f"{path} is a device, pipe or socket: name a regular file")
        temporary.touch()
        try:
            yield temporary
            if not has_checksum:
                flush(temporary)
            nbytes = temporary.stat().st_size
            os.replace(temporary, path)
            if path.parent.parent == cache_folder():
                note_write(cache_folder(), nbytes)
        finally:
            temporary.unlink(missing_ok=True)


def flush(path: Path, *, uncache: bool = False) -> None:
    """Wait until a file is on disk, so that a power cut or a full disk cannot leave it empty.

    `uncache` also drops it from the page cache, where new data sits in small pages. When it is
    read again, it can be mapped with huge pages.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if uncache and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
