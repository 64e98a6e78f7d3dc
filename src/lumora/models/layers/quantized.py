"""Matrices of 8 and 4-bit weights, in blocks with a scale each, as ordinary graph operations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.reuse import traced_once

BLOCK = 32  # Weights that share a scale, as in GGUF's Q8_0 and Q4_0.
_HALF = BLOCK // 2
# A float32 this large has no fraction, so adding it rounds to the nearest whole number.
_ROUNDER = 1.5 * 2**23
SMALLEST_NORMAL = 2.0**-126  # Of float32.

Planes = dict[str, NDArray[Any]]  # The arrays of one matrix, such as its codes and its scales.
Layout = dict[str, tuple[tuple[int, ...], Any]]  # The shape and data type of each plane.


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix `[outputs, inputs]` whose rows are cut into blocks of 32, as in GGUF.

    At 8 bits, `codes` is int8 `[outputs, blocks, 32]` and a weight is `code * scale`. At 4 bits it
    is uint8 `[outputs, blocks, 16]`, with weights 0 to 15 in the low nibbles and 16 to 31 in the
    high ones, and a weight is `(nibble - 8) * scale`. `scales` is float16 `[outputs, blocks]`.
    """

    codes: NDArray[Any]
    scales: NDArray[np.float16]

    ndim = 2

    @staticmethod
    def layout(shape: tuple[int, ...], bits: int) -> Layout:
        blocks = shape[0], shape[1] // BLOCK
        codes = ((*blocks, BLOCK), lm.int8) if bits == 8 else ((*blocks, _HALF), lm.uint8)
        return {"codes": codes, "scales": (blocks, lm.float16)}

    @property
    def size(self) -> int:
        return self.scales.size * BLOCK

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def product(self, x: lm.Tensor, activations: Any = lm.int8) -> lm.Tensor:
        """`x @ matrix.T` for `x` of `[tokens, inputs]`, rounded by blocks to `activations`."""
        return _product(x, lm.asarray(self.codes), lm.asarray(self.scales), activations)

    def rows(self, indices: lm.Tensor) -> lm.Tensor:
        """`matrix[indices]` in float32, for a vector of indices."""
        codes, scales = lm.asarray(self.codes)[indices], lm.asarray(self.scales)[indices]
        if codes.dtype == lm.int8:
            values = codes.astype(lm.float32)
        else:
            both = codes[:, :, None]
            nibbles = lm.where(lm.arange(2)[:, None] < 1, both & 15, both >> 4)
            values = nibbles.astype(lm.float32).reshape(*scales.shape, BLOCK) - 8
        tokens, blocks = scales.shape
        return (values * scales.astype(lm.float32)[:, :, None]).reshape(tokens, blocks * BLOCK)


@traced_once
def _product(x: lm.Tensor, codes: lm.Tensor, scales: lm.Tensor, activations: Any) -> lm.Tensor:
    q, scale = round_activations(x, activations)
    if codes.dtype == lm.int8:
        dots = lm.sum(q[:, None] * codes.astype(lm.int32), axis=-1, dtype=lm.int32)
    else:
        low, high = (codes & 15).astype(lm.int32), (codes >> 4).astype(lm.int32)
        pairs = low * q[:, None, :, :_HALF] + high * q[:, None, :, _HALF:]
        # The nibbles stay unsigned, and their offset of 8 is applied once for all outputs.
        offset = -8 * lm.sum(q, axis=-1, dtype=lm.int32)
        dots = lm.sum(pairs, axis=-1, dtype=lm.int32) + offset[:, None]
    scales = scales.astype(lm.float32)
    return lm.sum(dots.astype(lm.float32) * (scale[:, None] * scales), axis=-1)


def round_activations(x: lm.Tensor, dtype: Any, block: int = BLOCK) -> tuple[lm.Tensor, lm.Tensor]:
    """Integers of `dtype` widened to int32, `[tokens, blocks, block]`, and each block's scale."""
    tokens, inputs = x.shape
    blocks = x.reshape(tokens, inputs // block, block)
    scale = lm.max(lm.abs(blocks), axis=-1) / np.iinfo(dtype).max
    # A subnormal scale is too coarse to keep the quotients in range, so such a block gives zeros.
    safe = lm.where(scale < SMALLEST_NORMAL, 1.0, scale)
    rounded = blocks / safe[:, :, None] + _ROUNDER - _ROUNDER
    return rounded.astype(dtype).astype(lm.int32), scale
