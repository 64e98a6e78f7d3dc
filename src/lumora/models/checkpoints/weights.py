"""Safetensors files as read-only views of mapped memory. No weight is read or copied here."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import damaged, missing
from lumora.storage import map_file

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    raw: NDArray[np.uint8]


class Weights:
    """The tensors of a checkpoint, by name. `viewed` has those that a model has asked for."""

    def __init__(self, name: str, files: Mapping[Path, list[str] | None]) -> None:
        self._name = name
        self.viewed: dict[str, NDArray[Any]] = {}
        self._stored: dict[str, _Stored] = {}
        for path, indexed in files.items():
            found = dict(_map_file(path))
            for tensor in found if indexed is None else indexed:
                if tensor not in found:
                    raise damaged(path, f"it lacks {tensor}, which the index places there")
                self._stored[tensor] = found[tensor]

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self._stored.items()}

    def view(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A tensor in its stored data type. It must have the shape that the config implies."""
        remedy = "take the weights and config.json from the same model"
        if (stored := self._stored.get(name)) is None:
            raise LumoraError(f"{self._name} lacks the tensor {name}: {remedy}")
        if stored.dtype not in _DTYPES:
            raise LumoraError(
                f"{stored.path}: {name} is stored as {stored.dtype}, which is not implemented: "
                "choose a checkpoint in bfloat16, float16 or float32"
            )
        if stored.shape != shape:
            raise LumoraError(
                f"{stored.path}: {name} has the shape {stored.shape}, "
                f"but config.json implies {shape}: {remedy}"
            )
        self.viewed[name] = stored.raw.view(_DTYPES[stored.dtype]).reshape(shape)
        return self.viewed[name]


def _map_file(path: Path) -> Iterator[tuple[str, _Stored]]:
    if not path.is_file():
        raise missing(path)
    try:
        # Opening checks the header against the file's length, so the offsets below are sound.
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise damaged(path, error) from error
    # One mapping for the file, since each holds a file descriptor.
    file = map_file(path)
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            raw = file[start + begin : start + end]
            yield name, _Stored(path, entry["dtype"], tuple(entry["shape"]), raw)
