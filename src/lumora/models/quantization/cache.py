"""A checkpoint's matrices, quantised once into one file in the cache and mapped from there."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.layers.config import HEAD
from lumora.models.layers.quantized import BLOCK, Quantized
from lumora.models.quantization.rounding import round_blocks
from lumora.storage import SourceArray, derived_weights

BITS = {"q8": 8, "q4": 4}
_FORMAT_VERSION = 1  # Raise it whenever the file's layout or the rounding changes.
_WEIGHTS_AT_ONCE = 4096 * BLOCK  # So that the temporaries of rounding fit a processor's cache.


class _CachedMatrix(NamedTuple):
    """One matrix in the file: all of its codes, then all of its scales."""

    names: list[str]
    shape: tuple[int, ...]
    bits: int

    @property
    def nbytes(self) -> int:
        block_bytes = BLOCK * self.bits // 8 + 2  # The codes, and a float16 scale.
        return self.shape[0] * self.shape[1] // BLOCK * block_bytes


def quantize_weights(weights: Mapping[str, NDArray[Any]], width: str) -> dict[str, Quantized]:
    """The quantised form of each matrix in `weights` whose rows are whole blocks."""
    entries, result = _list_matrices(weights, BITS[width]), dict[str, Quantized]()
    if not entries:
        return result
    raw = derived_weights(
        "quantized",
        (_FORMAT_VERSION, entries),
        [SourceArray(weights[entry.names[0]]) for entry in entries],
        lambda file: file.writelines(_contents(weights, entries)),
    )
    for entry in entries:
        result |= dict.fromkeys(entry.names, _view(raw[: entry.nbytes], entry))
        raw = raw[entry.nbytes :]
    return result


def _list_matrices(weights: Mapping[str, NDArray[Any]], bits: int) -> list[_CachedMatrix]:
    names_by_address: dict[int, list[str]] = {}  # Tied matrices start at one address.
    for name, x in weights.items():
        if x.ndim == 2 and x.shape[1] % BLOCK == 0:
            names_by_address.setdefault(x.ctypes.data, []).append(name)
    # The head's errors go straight into the logits, so it keeps 8 bits.
    return [
        _CachedMatrix(names, weights[names[0]].shape, 8 if HEAD in names else bits)
        for names in names_by_address.values()
    ]


def _contents(weights: Mapping[str, NDArray[Any]], entries: list[_CachedMatrix]) -> Iterator[bytes]:
    for (name, *_), _, bits in entries:
        flat, all_scales = weights[name].reshape(-1), []
        for start in range(0, flat.size, _WEIGHTS_AT_ONCE):
            codes, scales = round_blocks(flat[start : start + _WEIGHTS_AT_ONCE], bits)
            if not np.isfinite(scales).all():
                raise LumoraError(
                    f"{name} holds a weight that is not finite, or too large to quantise: "
                    "check the weight files, or leave quantize out"
                )
            all_scales.append(scales.tobytes())
            yield codes.tobytes()
        yield from all_scales


def _view(raw: NDArray[np.uint8], entry: _CachedMatrix) -> Quantized:
    outputs, blocks = entry.shape[0], entry.shape[1] // BLOCK
    split = len(raw) - 2 * outputs * blocks
    codes = raw[:split].view(np.int8 if entry.bits == 8 else np.uint8)
    scales = raw[split:].view(np.float16)
    return Quantized(codes.reshape(outputs, blocks, -1), scales.reshape(outputs, blocks))
