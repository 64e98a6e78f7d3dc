"""The file's outside: one safetensors file, whose last tensor is a checksum of all before it."""

import hashlib
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from lumora.errors import LumoraError
from lumora.formats import safetensors_layout
from lumora.graph import dtypes
from lumora.graph.dtypes import Array, raw_bytes
from lumora.storage import MappedFile, atomic_write, remembered

FORMAT, VERSION = "lumora", 1
_CHECKSUM, _CHECKSUM_BYTES = "checksum", 32


def write(path: Path, tensors: Mapping[str, Array]) -> None:
    listed = {**tensors, _CHECKSUM: np.zeros(_CHECKSUM_BYTES, np.uint8)}
    header, starts = safetensors_layout.header(listed, {"format": FORMAT, "version": str(VERSION)})
    pieces = (raw_bytes(tensors[name]) for name in list(starts)[:-1])
    checksum = hashlib.sha256()
    with atomic_write(path.absolute()) as new, new.open("wb") as file:
        for piece in chain([memoryview(header)], pieces):
            checksum.update(piece)
            file.write(piece)
        file.write(checksum.digest())


def damaged(path: Path, reason: object) -> LumoraError:
    """The reason may quote the file, whose text must not reach a terminal as control codes."""
    shown = "".join(x if x.isprintable() else "?" for x in str(reason)[:300])
    return LumoraError(f"{path} is damaged ({shown}): copy or export it again")


def read(path: Path) -> dict[str, Array]:
    """Read-only views of the mapped file."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise LumoraError(f"{path} {problem}: give a .lumora file, from `lumora export`")
    with path.open("rb") as start:
        is_ours = f'"format":"{FORMAT}"'.encode() in start.read(64)
    if not is_ours:
        raise LumoraError(f"{path} is not a .lumora file: make one with `lumora export`")
    try:
        # Opening checks the header against the file's length, so the offsets below are sound.
        with safe_open(path, framework="numpy") as opened:
            version = (opened.metadata() or {}).get("version")
    except SafetensorError as error:
        raise damaged(path, f"it is cut short or altered: {error}") from error
    if version != str(VERSION):
        found = f"{path} has version {version!r:.20}, and this Lumora reads {VERSION}"
        raise LumoraError(f"{found}: upgrade Lumora")
    file = MappedFile.open(path)
    _check_sum(path, file)
    try:
        tensors = safetensors_layout.views(file.array())
    except ValueError as error:
        raise damaged(path, error) from error
    for name, tensor in tensors.items():
        if flaw := _flaw(tensor):
            raise damaged(path, f"the tensor {name!r:.60} is not valid: {flaw}")
    return tensors


def _flaw(tensor: Array) -> str | None:
    # Kernels count on a truth value being 0 or 1, and one may become an index.
    if tensor.dtype == dtypes.bool_ and tensor.view(np.uint8).max(initial=0) > 1:
        return "it has a truth value that is neither 0 nor 1"
    return None if tensor.flags.aligned else "it is not aligned"


def _check_sum(path: Path, file: MappedFile) -> None:
    """A file that has passed is remembered until it changes, so that a start need not read it."""

    def verify() -> bool:
        data = file.array()
        body, expected = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if hashlib.sha256(body.data).digest() != expected.tobytes():
            raise damaged(path, "its checksum does not match")
        return True

    file.checksum()  # From here on, a rewrite in place is noticed even if it restores the time.
    remembered("verified", [file], verify)
