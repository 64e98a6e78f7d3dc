"""The safetensors layout, one tensor at a time: the library's writer and reader copy them all."""

import json
from collections.abc import Mapping
from typing import Any

from lumora.graph import dtypes
from lumora.graph.dtypes import Array

_CODES = {x: f"{x.kind.upper()}{8 * x.itemsize}" for x in dtypes.ALL}
_CODES |= {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def header(tensors: Mapping[str, Array], metadata: dict[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and where in it each tensor begins, in the order in which they lie."""
    entries, end = dict[str, Any](), 0
    # The format allows no gaps, so the widest come first, which aligns every one.
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets = [end, end := end + x.nbytes]
        entries[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    starts = {name: 8 + len(text) + x["data_offsets"][0] for name, x in entries.items()}
    return len(text).to_bytes(8, "little") + text, starts


def views(file: Array) -> dict[str, Array]:
    """The tensors in the bytes of a file, whose offsets the library has checked as it opened it."""
    data = 8 + int.from_bytes(file[:8].tobytes(), "little")
    tensors = {}
    for name, entry in json.loads(file[8:data].tobytes()).items():
        if name == "__metadata__":
            continue
        try:
            tensors[name] = _view(file[data:], entry)
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"the tensor {name!r:.60} is not valid: {error}") from error
    return tensors


def _view(data: Array, entry: Mapping[str, Any]) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"it is of {entry['dtype']}")
    stored = data[slice(*entry["data_offsets"])]
    return stored.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
