"""One format for GGUF's matrices of 4, 5 and 6 bits, and its arithmetic as graph operations."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.quantized import round_activations

QUAD = 4  # Neighbouring weights, whose bits lie alike in the four bytes of a word.


class Piece(NamedTuple):
    """`width` bits of a code from its bit `place` on, kept in a `word`'s bytes from `start` on."""

    word: int
    start: int
    width: int
    place: int = 0


# By the bits of a code, the pieces of each quad in a block. A dot instruction takes what a right
# shift and a mask leave of a word, so most codes lie whole, and the rest fill the top bits.
PIECES: dict[int, list[list[Piece]]] = {
    4: [[Piece(word, start, 4)] for word in range(4) for start in (0, 4)],
    5: [
        *([Piece(word, 0, 5)] for word in range(5)),
        [Piece(0, 5, 3, 2), Piece(3, 5, 2)],
        [Piece(1, 5, 3, 2), Piece(4, 5, 2)],
        [Piece(2, 5, 3, 2), Piece(3, 7, 1), Piece(4, 7, 1, 1)],
    ],
    6: [
        *([Piece(word, 0, 6)] for word in range(3)),
        [Piece(word, 6, 2, 2 * word) for word in range(3)],
    ],
}


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix `[outputs, inputs]` in which a weight is `(code - zero) * scale + minimum`.

    A row is cut into groups, and those into blocks. `codes` is uint8 `[outputs, groups, blocks,
    bytes]`. `scales` and `minima` are float16 `[outputs, groups]`. In the K types, each block
    multiplies them by its own int8, from `block_scales` and `block_minima`.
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
        tokens, (_, groups, blocks, _) = x.shape[0], self.codes.shape
        q, step = round_activations(x, lm.int8, QUAD * len(PIECES[self.bits]))
        total = lm.sum(q, axis=-1, dtype=lm.int32).reshape(tokens, 1, groups, blocks)
        q, step = q.reshape(tokens, 1, groups, blocks, -1), step.reshape(tokens, 1, groups, blocks)
        codes = lm.asarray(self.codes)
        terms = [
            [_field(codes, piece).astype(lm.int32) * _quad(q, quad) for piece in pieces]
            for quad, pieces in enumerate(PIECES[self.bits])
        ]
        # AVX2 adds products in 16 bits, which hold those of codes that add up to 127.
        most = 127 // (2**self.bits - 1)
        runs = (reduce(add, terms[i : i + most]) for i in range(0, len(terms), most))
        dots = reduce(add, (lm.sum(reduce(add, run), axis=-1, dtype=lm.int32) for run in runs))
        if self.zero:  # The codes stay unsigned, and their offset is paid once for all outputs.
            dots = dots + -self.zero * total
        y = dots.astype(lm.float32) * _factors(self.scales, self.block_scales)
        if self.minima is not None:
            y = y + total.astype(lm.float32) * _factors(self.minima, self.block_minima)
        return lm.sum(y * step, axis=(-2, -1))

    def rows(self, indices: lm.Tensor) -> lm.Tensor:
        """`matrix[indices]` in float32, for a vector of indices."""
        codes = lm.asarray(self.codes)[indices]
        quads = [reduce(add, (_field(codes, x) for x in pieces)) for pieces in PIECES[self.bits]]
        values = lm.stack(quads, axis=-2).astype(lm.float32) - self.zero
        values = values * _factors(self.scales, self.block_scales)[indices][..., None, None]
        if self.minima is not None:
            values = values + _factors(self.minima, self.block_minima)[indices][..., None, None]
        return values.reshape(indices.shape[0], self.size // len(self.codes))


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Blocks of one code to a byte, `[..., weights]`, as `Blocks.codes` holds them."""
    quads = np.ascontiguousarray(codes).view(np.uint32)
    words = np.zeros((*quads.shape[:-1], quads.shape[-1] * bits // 8), np.uint32)
    for quad, pieces in enumerate(PIECES[bits]):
        for word, start, width, place in pieces:
            words[..., word] |= (quads[..., quad] >> place & (2**width - 1) * 0x01010101) << start
    return words.view(np.uint8)


def _quad(x: lm.Tensor, number: int) -> lm.Tensor:
    return x[..., number * QUAD : (number + 1) * QUAD]


def _field(codes: lm.Tensor, piece: Piece) -> lm.Tensor:
    """What a piece adds to each code of its quad."""
    word, start, width, place = piece
    field = _quad(codes, word) >> (start - place) if start else _quad(codes, word)
    return field if start + width == 8 and not place else field & (2**width - 1 << place)


def _factors(groups: NDArray[Any], blocks: NDArray[Any] | None) -> lm.Tensor:
    factors = lm.asarray(groups).astype(lm.float32)[..., None]
    return factors if blocks is None else factors * lm.asarray(blocks).astype(lm.float32)
