"""Reading and writing safetensors files without holding a second copy of the tensors.

The `safetensors` library copies every tensor, so here it only validates a file's header.
A file is the header's length in 8 bytes, the header as JSON, and then the tensors' bytes.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from lumora.graph import dtypes
from lumora.graph.dtypes import Array, raw_bytes
from lumora.storage.atomic import atomic_write
from lumora.storage.mapping import MappedFile

_CODES = {x: f"{x.kind.upper()}{8 * x.itemsize}" for x in dtypes.ALL}
_CODES |= {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class StoredTensor(NamedTuple):
    """A tensor as the file describes it. `dtype` is the format's code, such as `BF16`."""

    dtype: str
    shape: tuple[int, ...]
    data: Array

    def array(self) -> Array:
        """A read-only view. Raises `ValueError` if Lumora has no such data type or shape."""
        if self.dtype not in _DTYPES:
            raise ValueError(f"the data type {self.dtype} is not supported")
        return self.data.view(_DTYPES[self.dtype]).reshape(self.shape)


class SafetensorsFile(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    mapping: MappedFile


def read_safetensors(path: Path) -> SafetensorsFile:
    """Map a file into memory, reading only its header. Raises `ValueError` if that is invalid."""
    try:
        # Opening checks the header against the file's length, so the offsets below are sound.
        with safe_open(path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
        mapping = MappedFile.open(path)
        data_start = 8 + int.from_bytes(mapping[:8], "little")
        data = mapping.array()[data_start:]
        tensors = {
            name: StoredTensor(x["dtype"], tuple(x["shape"]), data[slice(*x["data_offsets"])])
            for name, x in json.loads(mapping[8:data_start]).items()
            if name != "__metadata__"
        }
    except (SafetensorError, RecursionError, TypeError) as error:
        raise ValueError(error) from error
    return SafetensorsFile(tensors, metadata, mapping)


def write_safetensors(
    path: Path,
    tensors: Mapping[str, Array],
    metadata: dict[str, str],
    *,
    values: Iterable[Array] | None = None,
    final_metadata: Callable[[], dict[str, str]] | None = None,
) -> None:
    """Write a file atomically.

    To stream the tensors, pass their `values` in the order of `tensors`, which then supplies only
    shapes and data types. `final_metadata` is called after the last value, so it can hold their
    checksum. It replaces `metadata`, and its JSON must be equally long.
    """
    header, offsets = encode_header(tensors, metadata)
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        for name, array in zip(tensors, values or tensors.values(), strict=True):
            file.seek(len(header) + offsets[name])
            file.write(raw_bytes(array))
        final = encode_header(tensors, final_metadata())[0] if final_metadata else header
        if len(final) != len(header):
            raise ValueError("the final metadata does not fit the space that was left for it")
        file.seek(0)
        file.write(final)


def encode_header(
    tensors: Mapping[str, Array], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The bytes before the first tensor, and each tensor's offset after them, in file order."""
    entries: dict[str, object] = {"__metadata__": metadata}
    offsets, end = {}, 0
    # The format allows no gaps, so the widest data types come first, which aligns every tensor.
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets[name] = end
        span = [end, end + x.nbytes]
        entries[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": span}
        end += x.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
