"""One block-quantised matrix type for GGUF's formats of 2 to 6 bits, and its matrix product."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.quantized import round_activations
from lumora.models.layers.reuse import traced_once


class BitField(NamedTuple):
    """Where some bits of adjacent codes are packed. Each code has them in a byte of its own."""

    code: int  # The first of the codes.
    byte: int  # The first of the bytes.
    bit: int  # The lowest of the bits in each byte.
    width: int
    code_bit: int = 0  # The lowest of the bits in each code.


def _fields(*rows: tuple[int, ...]) -> list[BitField]:
    return [BitField(*row) for row in rows]


# The packing of one block, by the bits of a code. It is a list of partial sums, each small enough
# for AVX2's 16-bit accumulators: how many codes each bit field spans, and the fields. A dot
# instruction takes what a right shift and a mask leave of four bytes, so most codes are stored
# whole, and the rest fill the top bits.
# `.lumora` files store codes like this: if the packing changes, theirs must be converted on load.
PACKINGS: dict[int, list[tuple[int, list[BitField]]]] = {
    2: [(4, _fields((0, 0, 0, 2), (4, 0, 2, 2), (8, 0, 4, 2), (12, 0, 6, 2)))],
    # Sixteen codes share a scale but would fill only six bytes, so a block holds two such halves.
    3: [
        (4, _fields((0, 0, 0, 3), (4, 0, 3, 3), (8, 8, 0, 3), (12, 0, 6, 2), (12, 8, 6, 1, 2))),
        (4, _fields((16, 4, 0, 3), (20, 4, 3, 3), (24, 8, 3, 3), (28, 4, 6, 2), (28, 8, 7, 1, 2))),
    ],
    4: [(16, _fields((0, 0, 0, 4), (16, 0, 4, 4)))],
    5: [
        (16, _fields((0, 0, 0, 5))),
        (
            4,
            _fields((16, 16, 0, 5), (20, 0, 5, 3, 2), (20, 12, 5, 2))
            + _fields((24, 4, 5, 3, 2), (24, 16, 5, 2))
            + _fields((28, 8, 5, 3, 2), (28, 12, 7, 1), (28, 16, 7, 1, 1)),
        ),
    ],
    6: [
        (8, _fields((0, 0, 0, 6))),
        (4, _fields((8, 8, 0, 6), (12, 0, 6, 2), (12, 4, 6, 2, 2), (12, 8, 6, 2, 4))),
    ],
}


@dataclass(frozen=True, eq=False)
class BlockQuantized:
    """A matrix `[outputs, inputs]` in which a weight is `(code - zero) * scale + minimum`.

    A row is divided into groups, and those into blocks. `codes` is uint8 `[outputs, groups, blocks,
    bytes]`. `scales` and `minima` are float16 `[outputs, groups]`. In the K types, each block
    multiplies them by its own int8, from `block_scales` and `block_minima`. At 3 bits, each half
    of a block has its own, so `block_scales` has twice as many.
    """

    bits: int
    zero: int
    codes: NDArray[np.uint8]
    scales: NDArray[np.float16]
    minima: NDArray[np.float16] | None = None
    block_scales: NDArray[np.int8] | None = None
    block_minima: NDArray[np.int8] | None = None

    ndim = 2

    @property
    def size(self) -> int:
        return self.codes.size * 8 // self.bits

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in vars(self).values() if isinstance(x, np.ndarray))

    def product(self, x: lm.Tensor) -> lm.Tensor:
        """`x @ matrix.T` for `x` of `[tokens, inputs]`, which is rounded to int8 by blocks."""
        arrays = self.codes, self.scales, self.minima, self.block_scales, self.block_minima
        tensors = (None if array is None else lm.asarray(array) for array in arrays)
        return _product(x, self.bits, self.zero, *tensors)

    def rows(self, indices: lm.Tensor) -> lm.Tensor:
        """`matrix[indices]` in float32, for a vector of indices."""
        parts = _unpack(lm.asarray(self.codes)[indices], self.bits)
        codes = lm.concat([reduce(add, x) for part in parts for x in part.values()], axis=-1)
        values = codes.astype(lm.float32) - self.zero
        if self.bits == 3:  # Each half of a block has a scale of its own.
            values = values.reshape(*values.shape[:2], 16, 16)
        values = values * _block_factors(self.scales, self.block_scales)[indices][..., None]
        if self.minima is not None:
            values = values + _block_factors(self.minima, self.block_minima)[indices][..., None]
        return values.reshape(indices.shape[0], self.size // len(self.codes))


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Packs `[..., weights]` codes of a byte each into the form of `BlockQuantized.codes`."""
    quads = np.ascontiguousarray(codes).view(np.uint32)  # Four at a time.
    words = np.zeros((*quads.shape[:-1], quads.shape[-1] * bits // 8), np.uint32)
    for length, fields in PACKINGS[bits]:
        for code, byte, bit, width, code_bit in fields:
            for i in range(0, length, 4):
                field = (quads[..., (code + i) // 4] >> code_bit) & ((2**width - 1) * 0x01010101)
                words[..., (byte + i) // 4] |= field << bit
    return words.view(np.uint8)


@traced_once
def _product(
    x: lm.Tensor,
    bits: int,
    zero: int,
    codes: lm.Tensor,
    scales: lm.Tensor,
    minima: lm.Tensor | None,
    block_scales: lm.Tensor | None,
    block_minima: lm.Tensor | None,
) -> lm.Tensor:
    """With `x` rounded to `q * step`, each block contributes this. Its sums are in integers.

    `step * (scale * (sum(codes * q) - zero * sum(q)) + minimum * sum(q))`
    """
    tokens, (_, groups, blocks, nbytes) = x.shape[0], codes.shape
    q, step = round_activations(x, lm.int8, cast(int, nbytes) * 8 // bits)
    q_sums = lm.sum(q, axis=-1, dtype=lm.int32).reshape(tokens, 1, groups, blocks)
    q, step = q.reshape(tokens, 1, groups, blocks, -1), step.reshape(tokens, 1, groups, blocks)
    sums = []
    for part in _unpack(codes, bits):
        terms = []
        for (start, stop), fields in part.items():
            inputs = q[..., start:stop]
            terms += [field.astype(lm.int32) * inputs for field in fields]
        sums.append(lm.sum(reduce(add, terms), axis=-1, dtype=lm.int32))
    if bits == 3:  # Each half's scale is applied in integers, which leaves one scale to a group.
        assert block_scales is not None
        scale = block_scales.reshape(-1, groups, blocks, 2).astype(lm.int32)
        half_sums = lm.sum(q.reshape(tokens, 1, groups, blocks, 2, 16), axis=-1, dtype=lm.int32)
        sums = [(y + -zero * half_sums[..., i]) * scale[..., i] for i, y in enumerate(sums)]
        zero, block_scales = 0, None
    dots = reduce(add, sums)
    if zero:  # The codes stay unsigned, and the correction is shared by all outputs.
        dots = dots + -zero * q_sums
    y = dots.astype(lm.float32) * _block_factors(scales, block_scales)
    if minima is not None:
        y = y + q_sums.astype(lm.float32) * _block_factors(minima, block_minima)
    return lm.sum(y * step, axis=(-2, -1))


def _unpack(packed: lm.Tensor, bits: int) -> Iterator[dict[tuple[int, int], list[lm.Tensor]]]:
    """For each partial sum: its ranges of codes, each with the bit fields that add up to them."""
    for length, fields in PACKINGS[bits]:
        spans = {byte: packed[..., byte : byte + length] for byte in {x.byte for x in fields}}
        part: dict[tuple[int, int], list[lm.Tensor]] = {}
        for code, byte, bit, width, code_bit in fields:
            field = spans[byte] >> (bit - code_bit) if bit else spans[byte]
            if code_bit or bit + width < 8:
                field = field & ((2**width - 1) << code_bit)
            part.setdefault((code, code + length), []).append(field)
        yield part


def _block_factors(groups: Any, blocks: Any) -> lm.Tensor:
    """Each block's scale or minimum: its group's, times its own if it has one."""
    factors = lm.asarray(groups).astype(lm.float32)[..., None]
    return factors if blocks is None else factors * lm.asarray(blocks).astype(lm.float32)
