"""Strip mining: loops that cover an axis with register tiles, and smaller ones at its end."""

from collections.abc import Iterator
from typing import NamedTuple

from lumora.compiler.ir.tiles import possible_values
from lumora.graph import index as ix
from lumora.graph.index import Index

_PAIR = 2  # Each further width for a dynamic remainder would be another copy of the loop's body.
_MAX_SPECIALISED = 2  # Likewise for each remainder that gets a loop of its own size.


class Strip(NamedTuple):
    """One loop. Each of its iterations takes `copies` vectors of `lanes`."""

    copies: int
    lanes: int
    start: Index
    iterations: Index
    partial: int = 0  # If set, only this many lanes of the last vector are within the axis.


def strip_mine(extent: Index, unroll: int, lanes: int, has_masks: bool = False) -> Iterator[Strip]:
    """A main loop, and narrower ones for the remainder."""
    step, values = unroll * lanes, possible_values(extent)
    iterations, rest = ix.divide(extent, step)
    if (max(values, default=0) if values is not None else ix.high(extent)) >= step:
        yield Strip(unroll, lanes, 0, iterations)
    start, remainders = iterations * step, {value % step for value in values or ()}
    if values is None or len(remainders - {0}) > _MAX_SPECIALISED:
        yield from _any_remainder(start, rest, unroll, lanes)
        return
    for remainder in sorted(remainders - {0}):
        # It is 1 in the tiles that have this remainder, and 0 in the others.
        is_taken = 1 if len(remainders) == 1 else 1 - ix.least(1, (extent - remainder) % step)
        vectors, scalars = divmod(remainder, lanes)
        if has_masks and scalars:
            yield Strip(vectors + 1, lanes, start, is_taken, partial=scalars)
            continue
        if vectors:
            yield Strip(vectors, lanes, start, is_taken)
        if scalars:
            yield Strip(1, 1, start + vectors * lanes, is_taken * scalars)


def even_strips(extent: Index, rows: int) -> Iterator[Strip]:
    """Rows in strips that differ by at most one, since a thin one does little for each load."""
    if not isinstance(extent, int) or extent < 2 * rows:
        yield from strip_mine(extent, rows, 1)
        return
    count = -(-extent // rows)
    narrow, wide_count = divmod(extent, count)
    if wide_count:
        yield Strip(narrow + 1, 1, 0, wide_count)
    yield Strip(narrow, 1, wide_count * (narrow + 1), count - wide_count)


def _any_remainder(start: Index, rest: Index, unroll: int, lanes: int) -> Iterator[Strip]:
    """Pairs of vectors, then single ones, and then scalars."""
    shapes = [(copies, lanes) for copies in range(min(unroll - 1, _PAIR), 0, -1)]
    for copies, width in [*shapes, (1, 1)] if lanes > 1 else shapes:
        iterations, rest = ix.divide(rest, copies * width)
        if ix.high(iterations) > 0:
            yield Strip(copies, width, start, iterations)
        start += iterations * (copies * width)
