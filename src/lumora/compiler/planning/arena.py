"""Places intermediate buffers in one arena. Those that are never live together may overlap."""

from collections.abc import Mapping
from typing import NamedTuple

from lumora.compiler.ir.plan import ALIGNMENT
from lumora.compiler.planning.lifetimes import Lifetime
from lumora.compiler.planning.steps import Storage


class Arena(NamedTuple):
    offsets: dict[Storage, int]
    nbytes: int


def place_in_arena(lifetimes: Mapping[Storage, Lifetime]) -> Arena:
    """First fit, in the order in which buffers become live."""
    offsets, nbytes = {}, 0
    live: list[tuple[int, int, int]] = []  # The start, end and last wave of each.
    for storage, life in sorted(lifetimes.items(), key=lambda item: item[1].first):
        if storage.slot is not None:
            continue
        live = sorted((start, end, last) for start, end, last in live if last >= life.first)
        size, offset = storage.nbytes + -storage.nbytes % ALIGNMENT, 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = max(offset, end)
        live.append((offset, offset + size, life.last))
        offsets[storage], nbytes = offset, max(nbytes, offset + size)
    return Arena(offsets, nbytes)
