"""Buffers whose lifetimes do not overlap share memory."""

from dataclasses import dataclass

ALIGNMENT = 256  # The most that any device asks of where a buffer starts.


@dataclass
class Lifetime:
    """`first` and `last` count waves: groups of kernels that may run at the same time."""

    nbytes: int
    first: int
    last: int


def place(lifetimes: list[Lifetime]) -> tuple[list[int], int]:
    """An offset for each buffer, by first fit in the order of birth, and the arena's size."""
    offsets, size = [0] * len(lifetimes), 0
    live: list[tuple[int, int, int]] = []  # Start, end, last wave.
    for i, life in sorted(enumerate(lifetimes), key=lambda item: item[1].first):
        live = sorted(block for block in live if block[2] >= life.first)
        nbytes, start = life.nbytes + -life.nbytes % ALIGNMENT, 0
        for taken, end, _ in live:
            if taken - start >= nbytes:
                break
            start = max(start, end)
        live.append((start, start + nbytes, life.last))
        offsets[i], size = start, max(size, start + nbytes)
    return offsets, size
