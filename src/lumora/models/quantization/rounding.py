"""Rounding weights to the codes and scales of `Quantized`, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumora.models.layers.quantized import BLOCK

Floats = NDArray[np.float32]

# Candidate scales map a block's largest weight to minus each of these. GGUF's Q4_0 always uses 8.
_PEAK_CODES = (8.0, 7.0, 7.4, 7.7, 8.3, 8.6)
_MIN_SCALE = np.float32(1e-30)  # Smaller scales give codes of 0, as their inverse may overflow.


def round_blocks(weights: NDArray[Any], bits: int) -> tuple[NDArray[Any], NDArray[np.float16]]:
    """The codes and the scale of each 32 weights. A block that no scale fits gets inf or NaN."""
    # With a block in each column, every step below runs along contiguous memory.
    x = np.ascontiguousarray(weights.reshape(-1, BLOCK).astype(np.float32).T)
    with np.errstate(all="ignore"):
        if bits == 8:
            scales = (np.abs(x).max(axis=0) / 127).astype(np.float16)
            return _round_to_codes(x, scales, -127, 127).astype(np.int8).T, scales
        scales = _best_scales(x).astype(np.float16)
        nibbles = (_round_to_codes(x, scales, -8, 7) + 8).astype(np.uint8)
    return (nibbles[: BLOCK // 2] | nibbles[BLOCK // 2 :] << 4).T, scales


def _round_to_codes(x: Floats, scales: NDArray[Any], low: int, high: int) -> Floats:
    codes = x * np.where(np.abs(scales) > _MIN_SCALE, 1 / scales.astype(np.float32), 0)
    return np.clip(np.rint(codes, out=codes), low, high, out=codes)


def _best_scales(x: Floats) -> Floats:
    """Tries a few roundings, fits a scale to each by weighted least squares, and keeps the best."""
    top, bottom = x.max(axis=0), x.min(axis=0)
    largest = np.where(top > -bottom, top, bottom)
    # A plain fit clips the large weights, which the model's output depends on most.
    importance = np.abs(x)
    best, best_gain = largest / -8, np.zeros_like(largest)
    for peak in _PEAK_CODES:
        codes = _round_to_codes(x, largest / -peak, -8, 7)
        weighted = codes * importance
        overlap = np.einsum("ij,ij->j", weighted, x)
        scale = overlap / np.einsum("ij,ij->j", weighted, codes)
        gain = overlap * scale  # What this fit takes off the squared error.
        better = gain > best_gain
        best, best_gain = np.where(better, scale, best), np.where(better, gain, best_gain)
    return best
