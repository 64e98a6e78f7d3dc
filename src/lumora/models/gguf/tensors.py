"""A GGUF file's tensors, under Transformers' names.

Floats are mapped straight from the file. Quantised matrices, and rows that need reordering, are
converted on the first load, and mapped from one file in the cache after that.
"""

from collections.abc import Iterable
from functools import cached_property
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import damaged
from lumora.models.checkpoints.weights import Weights
from lumora.models.gguf import translation
from lumora.models.gguf.formats import FORMATS
from lumora.models.gguf.header import GgufHeader
from lumora.models.layers.quantized import Layout, Planes
from lumora.models.quantization.cache import cached_planes

FLOATS = {"F32": lm.float32, "F16": lm.float16, "BF16": lm.bfloat16}
_FORMAT_VERSION = 2  # Raise it whenever the planes, or their packing, change.
_CHUNK_BYTES = 1 << 18  # Converted at once, so that the temporaries stay in the L2 cache.


class GgufWeights(Weights):
    """It tracks which tensors were read, so that a file with any other can be refused."""

    def __init__(self, header: GgufHeader, head_dim: int) -> None:
        self._header, self._head_dim = header, head_dim
        self._architecture, self._path = translation.architecture(header), header.paths[0]
        # For each name, the file's tensor, and the expert's number if it holds several.
        self._sources: dict[str, tuple[str, int | None]] = {}
        self._unread = set(header.tensors) - {translation.ROPE_DIVISORS}
        self._unread -= translation.draft_tensors(header)
        self._used = frozenset(self._unread)
        for gguf_name in sorted(self._unread):
            self._check(gguf_name)
            name = translation.tensor_name(self._architecture, gguf_name)
            experts = range(header.tensors[gguf_name].shape[0]) if "*" in name else [None]
            for expert in experts:
                for each in {name.replace("gate_up_proj", f"{x}_proj") for x in ("gate", "up")}:
                    self._sources[each.replace("*", str(expert))] = gguf_name, expert

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def view(self, name: str, shape: tuple[int, ...]) -> Any:
        """An array, or a quantised matrix."""
        if name not in self._sources:
            raise damaged(self._path, f"it lacks the tensor that Transformers calls {name}")
        gguf_name, expert = self._sources[name]
        kind, stacked, *_ = self._header.tensors[gguf_name]
        is_transposed = self._architecture == "gpt2" and gguf_name.startswith("blk.")
        stored, rows = tuple(stacked if expert is None else stacked[1:]), slice(None)
        if ".ffn_gate_up_exps." in gguf_name and stored[:1] == (2 * shape[0],):
            rows = slice(shape[0]) if ".gate_proj." in name else slice(shape[0], None)
            stored = shape[0], *stored[1:]
        # A file drops the axes of size 1 from a convolution's kernel and a shared expert's gate.
        is_squeezed = 1 in shape and kind in FLOATS and stored == tuple(x for x in shape if x != 1)
        if (found := stored[::-1] if is_transposed else stored) != shape and not is_squeezed:
            cause = f"{gguf_name} has the shape {found}, but the metadata implies {shape}"
            raise damaged(self._path, cause)
        self._unread.discard(gguf_name)
        planes = self._converted.get(gguf_name)
        planes = planes or {"": self._header.raw(gguf_name).view(FLOATS[kind]).reshape(stacked)}
        planes = {key: x if expert is None else x[expert, rows] for key, x in planes.items()}
        tensor: Any = planes[""] if kind in FLOATS else FORMATS[kind].matrix(planes)
        if translation.has_added_one(self._architecture, gguf_name):
            return tensor.astype(np.float32) - 1
        if gguf_name.endswith(".ssm_a"):
            return self._a_log(gguf_name, tensor)
        if is_transposed:  # The GPT-2 loader will take `.T` of it.
            return tensor.T if kind in FLOATS else SimpleNamespace(T=tensor)
        return tensor.reshape(shape) if is_squeezed else tensor

    def refuse_unread(self) -> None:
        if self._unread:
            raise LumoraError(
                f"{self._path}: the tensor {min(self._unread)} is not implemented for "
                f"{self._architecture}: choose a file without it"
            )

    def _a_log(self, gguf_name: str, stored: Any) -> Any:
        """Recovers `A_log` from the `-exp(A_log)` that the file holds."""
        if not (stored <= 0).all():
            raise damaged(self._path, f"{gguf_name} is not negative")
        return np.log(np.maximum(-stored.astype(np.float32), np.finfo(np.float32).tiny))

    def _check(self, gguf_name: str) -> None:
        kind, shape, *_ = self._header.tensors[gguf_name]
        is_matrix = len(shape) > 1 and gguf_name != "position_embd.weight"
        is_matrix = is_matrix and ".ssm_conv1d." not in gguf_name
        implemented = [*FLOATS, *FORMATS] if is_matrix else list(FLOATS)
        if kind not in implemented:
            raise LumoraError(
                f"{self._path}: {gguf_name} is stored as {kind}, which is not implemented: "
                f"choose a file with only {', '.join(implemented)}, as a Q4_K_M is"
            )
        is_interleaved = translation.is_interleaved(self._architecture, gguf_name)
        if not shape or 0 in shape or (is_interleaved and shape[0] % self._head_dim):
            raise damaged(self._path, f"{gguf_name} has the shape {tuple(shape)}")

    @cached_property
    def _converted(self) -> dict[str, Planes]:
        """The planes of each tensor that cannot be used as stored. Floats have one, named ""."""
        layouts = {
            name: self._layout(name)
            for name, info in self._header.tensors.items()
            if name in self._used
            and (info.kind in FORMATS or translation.is_interleaved(self._architecture, name))
        }
        table = [(name, self._header.tensors[name]) for name in layouts]
        key = "planes", _FORMAT_VERSION, self._architecture, self._head_dim, table
        return cached_planes(key, [self._header.raw(x) for x in layouts], layouts, self._chunks)

    def _layout(self, name: str) -> Layout:
        kind, shape, _, _, nbytes = self._header.tensors[name]
        if kind in FLOATS:
            return {"": (tuple(shape), FLOATS[kind])}
        quantized = FORMATS[kind]
        leading = *shape[:-1], nbytes // quantized.nbytes // prod(shape[:-1])
        sample = quantized.planes(np.zeros((1, quantized.nbytes), np.uint8))
        return {part: ((*leading, *x.shape[1:]), x.dtype) for part, x in sample.items()}

    def _chunks(self, name: str) -> Iterable[Planes]:
        kind, shape, *_ = self._header.tensors[name]
        raw = np.asarray(self._header.raw(name))
        if translation.is_interleaved(self._architecture, name):
            # Transformers has the even rows of each head first, and then the odd ones.
            pairs = raw.reshape(shape[0] // self._head_dim, self._head_dim // 2, 2, -1)
            raw = pairs.swapaxes(1, 2).reshape(-1)
        if kind in FLOATS:
            return [{"": raw}]
        quantized = FORMATS[kind]
        groups, step = raw.reshape(-1, quantized.nbytes), _CHUNK_BYTES // quantized.nbytes
        return (quantized.planes(groups[i : i + step]) for i in range(0, len(groups), step))
