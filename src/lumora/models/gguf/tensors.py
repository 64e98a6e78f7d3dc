"""A GGUF file's tensors under Transformers' names, mapped from it or from planes in the cache."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import damaged
from lumora.models.checkpoints.weights import Weights
from lumora.models.gguf import translation
from lumora.models.gguf.formats import FORMATS, Planes
from lumora.models.gguf.header import Header
from lumora.storage import SourceArray, derived_weights

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_FORMAT_VERSION = 2  # Raise it whenever the planes, or the places of bits in them, change.
_PIECE = 1 << 18  # Bytes taken apart at once: their temporaries fit a processor's cache.


class GgufWeights(Weights):
    def __init__(self, header: Header, head_dim: int) -> None:
        self._header, self._head_dim = header, head_dim
        self._kind, self._path = translation.architecture(header), header.paths[0]
        # For each name, the file's tensor, and the expert's number if it holds several.
        self._places: dict[str, tuple[str, int | None]] = {}
        self._unread = set(header.tensors) - {translation.DIVISORS}
        for stored in sorted(self._unread):
            self._check(stored)
            name = translation.tensor_name(self._kind, stored)
            for expert in range(header.tensors[stored].shape[0]) if "*" in name else [None]:
                self._places[name.replace("*", str(expert))] = stored, expert

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self._shape(name) for name in self._places}

    def view(self, name: str, shape: tuple[int, ...]) -> Any:
        """An array, or a quantised matrix."""
        if name not in self._places:
            raise damaged(self._path, f"it lacks the tensor that Transformers calls {name}")
        (stored, expert), found = self._places[name], self._shape(name)
        if found != shape:
            cause = f"{stored} has the shape {found}, but the metadata implies {shape}"
            raise damaged(self._path, cause)
        self._unread.discard(stored)
        planes = self._rearranged.get(stored) or {"": self._floats(stored)}
        planes = {key: x if expert is None else x[expert] for key, x in planes.items()}
        kind = self._header.tensors[stored].kind
        tensor: Any = planes[""] if kind in FLOATS else FORMATS[kind].matrix(planes)
        if self._kind == "gemma3" and stored.endswith("norm.weight"):
            return tensor.astype(np.float32) - 1  # The file has added the 1 that Gemma adds.
        if self._is_transposed(stored):  # Its reader turns it back.
            return tensor.T if kind in FLOATS else SimpleNamespace(T=tensor)
        return tensor

    def refuse_unread(self) -> None:
        if self._unread:
            raise LumoraError(
                f"{self._path}: the tensor {min(self._unread)} is not implemented for "
                f"{self._kind}: choose a file without it"
            )

    def _check(self, stored: str) -> None:
        kind, shape, *_ = self._header.tensors[stored]
        is_matrix = len(shape) > 1 and stored != "position_embd.weight"
        if kind not in (implemented := [*FLOATS, *(FORMATS if is_matrix else ())]):
            raise LumoraError(
                f"{self._path}: {stored} is stored as {kind}, which is not implemented: choose a "
                f"file with only {', '.join(implemented)}, as a Q4_K_M is"
            )
        is_interleaved = translation.is_interleaved(self._kind, stored)
        if not shape or 0 in shape or (is_interleaved and shape[0] % self._head_dim):
            raise damaged(self._path, f"{stored} has the shape {tuple(shape)}")

    def _is_transposed(self, stored: str) -> bool:
        return self._kind == "gpt2" and stored.startswith("blk.")

    def _shape(self, name: str) -> tuple[int, ...]:
        stored, expert = self._places[name]
        shape = self._header.tensors[stored].shape[expert is not None :]
        return tuple(shape[::-1] if self._is_transposed(stored) else shape)

    def _floats(self, stored: str) -> NDArray[Any]:
        kind, shape, *_ = self._header.tensors[stored]
        return self._header.raw(stored).view(FLOATS[kind]).reshape(shape)

    @cached_property
    def _rearranged(self) -> dict[str, Planes]:
        """The tensors that cannot be read as they lie. They are written once, to one file."""
        layouts = {
            name: self._layout(name)
            for name, stored in self._header.tensors.items()
            if stored.kind in FORMATS or translation.is_interleaved(self._kind, name)
        }
        if not layouts:
            return {}
        pieces = (piece for name in layouts for piece in self._contents(name))
        inputs = [SourceArray(self._header.raw(name)) for name in layouts]
        table = [(name, self._header.tensors[name]) for name in layouts]
        key = "planes", _FORMAT_VERSION, self._kind, self._head_dim, table
        raw = derived_weights("quantized", key, inputs, lambda file: file.writelines(pieces))
        for planes in layouts.values():
            for part, x in planes.items():
                planes[part], raw = raw[: x.nbytes].view(x.dtype).reshape(x.shape), raw[x.nbytes :]
        return layouts

    def _layout(self, name: str) -> Planes:
        """Stand-ins with the shape and the type of each plane, in the order of the file."""
        kind, shape, _, _, nbytes = self._header.tensors[name]
        if kind in FLOATS:
            return {"": self._floats(name)}
        form = FORMATS[kind]
        leading = *shape[:-1], nbytes // form.nbytes // prod(shape[:-1])
        sample = form.planes(np.zeros((1, form.nbytes), np.uint8))
        return {key: np.broadcast_to(x[0], (*leading, *x.shape[1:])) for key, x in sample.items()}

    def _contents(self, name: str) -> Iterator[bytes]:
        kind, shape, *_ = self._header.tensors[name]
        raw = np.asarray(self._header.raw(name))
        if translation.is_interleaved(self._kind, name):
            pairs = raw.reshape(shape[0] // self._head_dim, self._head_dim // 2, 2, -1)
            raw = pairs.swapaxes(1, 2).reshape(-1)
        if kind in FLOATS:
            yield raw.tobytes()
            return
        form, later = FORMATS[kind], dict[str, list[bytes]]()
        groups, step = raw.reshape(-1, form.nbytes), _PIECE // form.nbytes
        for start in range(0, len(groups), step):
            (_, codes), *factors = form.planes(groups[start : start + step]).items()
            yield codes.tobytes()
            for key, x in factors:
                later.setdefault(key, []).append(x.tobytes())
        for plane in later.values():
            yield from plane
