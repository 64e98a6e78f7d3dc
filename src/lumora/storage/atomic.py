"""Writing files atomically: a reader sees the old file or the whole new one."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    detect an incomplete file and make it again. Outside the cache, a file keeps its permissions.
    """
    temporary = path.with_name(signed_name(f".{uuid.uuid4().hex}", path.suffix))
    with write_errors_explained(path):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise LumoraError(f"{path} is a device, pipe or socket: name a regular file")
        is_cache_entry = path.parent.parent == cache_folder()
        old_mode = None if is_cache_entry else _permissions(path)
        # The new contents of a private file must be private while they are written, too.
        temporary.touch(mode=0o666 if old_mode is None else 0o600)
        try:
            yield temporary
            if not has_checksum:
                flush(temporary)
            if old_mode is not None:
                with suppress(OSError):  # Some file systems, such as FAT, have no permissions.
                    temporary.chmod(old_mode)
            nbytes = temporary.stat().st_size
            os.replace(temporary, path)
            if is_cache_entry:
                note_write(cache_folder(), nbytes)
        finally:
            temporary.unlink(missing_ok=True)


def _permissions(path: Path) -> int | None:
    """The permission bits of a regular file, or None if there is no such file."""
    with suppress(OSError):
        if stat.S_ISREG(mode := path.stat().st_mode):
            return mode & 0o777
    return None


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
