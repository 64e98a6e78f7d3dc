"""Reads a GGUF file's metadata and tensor table. Parsing takes seconds, so both are cached."""

import re
import struct
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged
from lumora.models.gguf import ollama
from lumora.models.gguf.files import MAGIC, first_bytes
from lumora.storage import MappedFile, cached_from_files, code_version

EMBEDDING = "token_embd.weight"
_VOCABULARY_KEYS = [f"tokenizer.ggml.{x}" for x in ("tokens", "scores", "token_type", "merges")]


class TensorInfo(NamedTuple):
    """Where a tensor is stored. Its shape is in NumPy's order, the reverse of the file's."""

    kind: str  # The name of its ggml type.
    shape: list[int]
    shard: int
    offset: int
    nbytes: int


_MetadataAndTensors = tuple[dict[str, Any], dict[str, TensorInfo]]


class GgufHeader:
    """The headers of a model's shards. `metadata` leaves out the vocabulary, which is large."""

    def __init__(self, paths: list[Path]) -> None:
        for path in paths:
            _check_start(path)
        self.paths = paths
        self._files = [MappedFile.open(path) for path in paths]
        self._mapped = [file.array() for file in self._files]
        metadata, tensors = self.cached_from_files("header", self._without_vocabulary)
        self.metadata = Settings(paths[0], metadata)
        self.tensors = {name: TensorInfo(*info) for name, info in tensors.items()}
        if (count := self.metadata.get("split.count") or 1) != len(paths):
            raise LumoraError(
                f"{paths[0]} is one of {count} shards: keep them in one folder, under names "
                "that end as they were published, such as -00001-of-00002.gguf"
            )

    def cached_from_files(self, what: str, derive: Callable[[], Any]) -> Any:
        """The JSON value that `derive` returns, cached for as long as the files are unchanged."""
        return cached_from_files((what, code_version("models/gguf")), self._files, derive)

    def with_vocabulary(self) -> Settings:
        """All of the metadata. Unlike `metadata`, this has to parse the file."""
        return Settings(self.paths[0], self._first_shard[0])

    def raw(self, name: str) -> NDArray[np.uint8]:
        _, _, shard, offset, nbytes = self.tensors[name]
        return self._mapped[shard][offset : offset + nbytes]

    @cached_property
    def _first_shard(self) -> _MetadataAndTensors:
        metadata, tensors = _read(self.paths[0], self._mapped[0], 0)
        if not ollama.is_gemma3(metadata):
            return metadata, tensors
        text = {k: x for k, x in tensors.items() if not k.startswith(ollama.VISION_TENSORS)}
        rows = text[EMBEDDING].shape[0] if EMBEDDING in text and text[EMBEDDING].shape else None
        return ollama.convert_gemma3_metadata(metadata, rows), text

    def _without_vocabulary(self) -> _MetadataAndTensors:
        metadata, tensors = self._first_shard
        for shard, path in enumerate(self.paths[1:], 1):
            tensors = tensors | _read(path, self._mapped[shard], shard)[1]
        return {key: x for key, x in metadata.items() if key not in _VOCABULARY_KEYS}, tensors


def _check_start(path: Path) -> None:
    start = first_bytes(path)
    if len(start) < 8 or not start.startswith(MAGIC):
        raise damaged(path, "it does not start as a GGUF file does")
    if (version := struct.unpack("<I", start[4:])[0]) not in (2, 3):
        what = "big-endian GGUF" if version >> 16 else f"version {version} of GGUF"
        raise LumoraError(f"{path}: {what} is not implemented: convert the model again")


def _read(path: Path, data: NDArray[np.uint8], shard: int) -> _MetadataAndTensors:
    import gguf  # Imported late, as a warm start does not need it.

    class MappedReader(gguf.GGUFReader):
        def _get(
            self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
        ) -> NDArray[Any]:
            # Several times quicker than the library's slices, and it stops at the file's end.
            # It reads the file that was mapped, which may no longer be the one at `path`.
            if offset + int(count) * np.dtype(dtype).itemsize > len(data):
                raise ValueError("it ends before all that its header lists")
            return np.frombuffer(data, dtype, int(count), offset)

    try:
        reader = MappedReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise LumoraError(
                f"{path}: the tensor type number {unknown[1]} is not implemented: "
                "choose another file of this model, such as its Q4_K_M"
            ) from error
        raise damaged(path, error) from error
    tensors = {}
    for x in reader.tensors:
        shape = x.shape[::-1].tolist()
        tensors[x.name] = TensorInfo(x.tensor_type.name, shape, shard, x.data_offset, x.n_bytes)
    return metadata, tensors
