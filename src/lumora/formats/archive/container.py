"""The outer layer of a `.lumora` file: safetensors, with a checksum as the last tensor."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lumora.errors import LumoraError
from lumora.formats.safetensors_file import StoredTensor, encode_header, read_safetensors
from lumora.graph import dtypes
from lumora.graph.dtypes import Array, raw_bytes
from lumora.storage import MappedFile, atomic_write, cached_from_files

_METADATA = {"format": "lumora", "version": "1"}
_SHA256_BYTES = 32


def write(path: Path, tensors: Mapping[str, Array]) -> None:
    """Write `tensors`, followed by the SHA-256 of every byte before it."""
    listed = {**tensors, "checksum": np.zeros(_SHA256_BYTES, np.uint8)}
    header, offsets = encode_header(listed, _METADATA)
    checksum = hashlib.sha256(header)
    with atomic_write(path.absolute()) as new, new.open("wb") as file:
        file.write(header)
        for name in list(offsets)[:-1]:
            data = raw_bytes(tensors[name])
            checksum.update(data)
            file.write(data)
        file.write(checksum.digest())


def read(path: Path) -> dict[str, Array]:
    """Verify a file's version and checksum, and return read-only views of its tensors."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise LumoraError(f"{path} {problem}: give a .lumora file, from `lumora export`")
    with path.open("rb") as start:
        if b'"format":"lumora"' not in start.read(64):
            raise LumoraError(f"{path} is not a .lumora file: make one with `lumora export`")
    try:
        tensors, metadata, mapping = read_safetensors(path)
    except ValueError as error:
        raise damaged(path, f"it is cut short or altered: {error}") from error
    if (version := metadata.get("version")) != _METADATA["version"]:
        found = f"{path} has version {version!r:.20}, and this Lumora reads {_METADATA['version']}"
        raise LumoraError(f"{found}: upgrade Lumora")
    _verify_checksum(path, mapping)
    return {name: _checked_array(path, name, tensor) for name, tensor in tensors.items()}


def damaged(path: Path, reason: str) -> LumoraError:
    """The error for a bad file. `reason` may quote the file, so control codes are removed."""
    shown = "".join(x if x.isprintable() else "?" for x in reason[:300])
    return LumoraError(f"{path} is damaged ({shown}): copy or export it again")


def _checked_array(path: Path, name: str, tensor: StoredTensor) -> Array:
    try:
        array = tensor.array()
        # Kernels assume that a boolean is 0 or 1, and may use one as an index.
        if array.dtype == dtypes.bool_ and tensor.data.max(initial=0) > 1:
            raise ValueError("it has a boolean that is neither 0 nor 1")
        if not array.flags.aligned:
            raise ValueError("it is not aligned")
    except (OverflowError, TypeError, ValueError) as error:
        raise damaged(path, f"the tensor {name!r:.60} is not valid: {error}") from error
    return array


def _verify_checksum(path: Path, file: MappedFile) -> None:
    """A file that passes is remembered until it changes, so a warm start need not read it."""

    def verify() -> bool:
        body, expected = file.array()[:-_SHA256_BYTES], file[-_SHA256_BYTES:]
        if hashlib.sha256(body.data).digest() != expected:
            raise damaged(path, "its checksum does not match")
        return True

    file.checksum()  # From here on, a rewrite in place is noticed even if it restores the time.
    cached_from_files("verified", [file], verify)
