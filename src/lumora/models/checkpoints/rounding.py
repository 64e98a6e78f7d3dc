"""Rounding weights to the codes and scales of `Quantized`, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumora.models.layers.quantized import BLOCK

Floats = NDArray[np.float32]

# Where a block's largest weight may land, in steps below zero. GGUF's Q4_0 always takes 8.
_REACHES = (8.0, 7.0, 7.4, 7.7, 8.3, 8.6)


def round_blocks(weights: NDArray[Any], bits: int) -> tuple[NDArray[Any], NDArray[np.float16]]:
    """The codes and the scale of each 32 weights. A block that no scale fits gets inf or NaN."""
    # With a block in each column, every step below runs along contiguous memory.
    x = np.ascontiguousarray(weights.reshape(-1, BLOCK).astype(np.float32).T)
    with np.errstate(all="ignore"):
        if bits == 8:
            scales = (np.abs(x).max(axis=0) / 127).astype(np.float16)
            return _steps(x, scales, -127, 127).astype(np.int8).T, scales
        scales = _best_scales(x).astype(np.float16)
        nibbles = (_steps(x, scales, -8, 7) + 8).astype(np.uint8)
    return (nibbles[: BLOCK // 2] | nibbles[BLOCK // 2 :] << 4).T, scales


def _steps(x: Floats, scales: NDArray[Any], least: int, most: int) -> Floats:
    steps = x * np.where(np.abs(scales) > np.float32(1e-30), 1 / scales.astype(np.float32), 0)
    return np.clip(np.rint(steps, out=steps), least, most, out=steps)


def _best_scales(x: Floats) -> Floats:
    """Tries a few roundings, fits a scale to each by weighted least squares, and keeps the best."""
    top, bottom = x.max(axis=0), x.min(axis=0)
    largest = np.where(top > -bottom, top, bottom)
    # A plain fit clips the large weights, which the model's output depends on most.
    importance = np.abs(x)
    best, best_gain = largest / -8, np.zeros_like(largest)
    for reach in _REACHES:
        steps = _steps(x, largest / -reach, -8, 7)
        weighted = steps * importance
        overlap = np.einsum("ij,ij->j", weighted, x)
        scale = overlap / np.einsum("ij,ij->j", weighted, steps)
        gain = overlap * scale  # What this fit takes off the squared error.
        better = gain > best_gain
        best, best_gain = np.where(better, scale, best), np.where(better, gain, best_gain)
    return best
