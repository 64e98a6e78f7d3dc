"""The file's outside: one safetensors file, whose last tensor is a checksum of all before it."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lumora import _store
from lumora.cache import folder
from lumora.errors import LumoraError
from lumora.graph import dtypes
from lumora.graph.dtypes import Array

FORMAT, VERSION = "lumora", 1
_CHECKSUM, _CHECKSUM_BYTES = "checksum", 32
_CODES = {x: f"{x.kind.upper()}{8 * x.itemsize}" for x in dtypes.ALL}
_CODES |= {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: Path, tensors: Mapping[str, Array]) -> None:
    checksum = hashlib.sha256()
    with _store.writing(path.absolute()) as new, new.open("wb") as file:
        for piece in _pieces(tensors):
            checksum.update(piece)
            file.write(piece)
        file.write(checksum.digest())
        file.flush()
        os.fsync(file.fileno())


def _pieces(tensors: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """One tensor at a time: the library's writer would hold a copy of them all."""
    # The format allows no gaps, so the widest come first, which aligns every one.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, object] = {"__metadata__": {"format": FORMAT, "version": str(VERSION)}}
    end = 0
    for name, x in {**ordered, _CHECKSUM: np.zeros(_CHECKSUM_BYTES, np.uint8)}.items():
        offsets = [end, end := end + x.nbytes]
        header[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from map(raw, ordered.values())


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
    file = np.memmap(path, np.uint8, mode="r")
    _check_sum(path, file)
    data = 8 + int.from_bytes(file[:8].tobytes(), "little")
    entries = json.loads(file[8:data].tobytes())
    del entries["__metadata__"]
    tensors = {}
    for name, entry in entries.items():
        try:
            tensors[name] = _tensor(file[data:], entry)
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            raise damaged(path, f"the tensor {name!r:.60} is not valid: {error}") from error
    return tensors


def _tensor(data: Array, entry: Mapping[str, Any]) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"it is of {entry['dtype']}")
    stored = data[slice(*entry["data_offsets"])]
    tensor = stored.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    if not tensor.flags.aligned:
        raise ValueError("it is not aligned")
    # Kernels count on a truth value being 0 or 1, and one may become an index.
    if tensor.dtype == dtypes.bool_ and stored.max(initial=0) > 1:
        raise ValueError("it has a truth value that is neither 0 nor 1")
    return tensor


def _check_sum(path: Path, file: Array) -> None:
    """A file that has passed is remembered until it changes, so that a start need not read it."""
    status = path.stat()
    identity = str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns
    passed = folder() / "plans" / f"{_store.digest(identity)}.passed"
    if _store.read_json(passed):
        return
    if hashlib.sha256(file[:-_CHECKSUM_BYTES].data).digest() != file[-_CHECKSUM_BYTES:].tobytes():
        raise damaged(path, "its checksum does not match")
    with suppress(LumoraError):  # A cache that cannot be written only costs time.
        _store.write_json(passed, True)
