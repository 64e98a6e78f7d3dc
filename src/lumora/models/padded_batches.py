"""Rows of token ids in padded batches of similar length, which one program serves."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError

_MAX_BATCH = 64
# This bounds the scratch memory of a model with thousands of positions. 64 rows of 512 just fit.
_MAX_TOKENS = 1 << 15
_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 128  # The sizes that the kernels are chosen for.


class PaddedBatches:
    """The shapes that a model's program takes: `ids` and, for each row of them, its length."""

    def __init__(self, vocab_size: int, positions: int) -> None:
        self._vocab_size, self._positions = vocab_size, positions
        batch = lm.Dim("batch", max=_MAX_BATCH, buckets=())
        self.row_axes = {0: batch}
        self.token_axes = {0: batch, 1: lm.Dim("length", max=positions, buckets=())}
        ids = np.zeros((_TYPICAL_BATCH, min(_TYPICAL_LENGTH, positions)), np.int32)
        self.example = ids, np.full(len(ids), ids.shape[1], np.int32)

    def checked(
        self, ids: ArrayLike, lengths: ArrayLike | None
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """A caller's batch. Without `lengths`, no row has padding."""
        ids = checked_integers("ids", ids, rank=2, low=0, high=self._vocab_size - 1)
        rows, length = ids.shape
        if rows > _MAX_BATCH or length > self._positions:
            limit = _MAX_BATCH, self._positions
            raise LumoraError(f"ids has the shape {ids.shape}, but the limit is {limit}: split it")
        return ids, for_each_row("lengths", length if lengths is None else lengths, rows, 1, length)


def batches_by_length(lengths: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The indices of each batch, longest rows first. No row is more than a quarter padding."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = lengths[order[0]]
        most = np.clip(_MAX_TOKENS // max(longest, 1), 1, _MAX_BATCH)
        count = np.sum(4 * lengths[order[:most]] >= 3 * longest)
        yield order[:count]
        order = order[count:]


def padded(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return batch


def for_each_row(name: str, given: Any, rows: int, low: int, high: int) -> NDArray[np.int32]:
    """A whole number for each row, or one that stands for all of them."""
    values = checked_integers(name, [given] * rows if type(given) is int else given, 1, low, high)
    if len(values) != rows:
        raise LumoraError(f"ids has {rows} rows, but {name} {len(values)}: give one for each")
    return values


def checked_integers(name: str, given: Any, rank: int, low: int, high: int) -> NDArray[np.int32]:
    try:
        values = np.asarray(given)
    except ValueError as error:
        raise LumoraError(f"the rows of {name} differ in length: pad them") from error
    if values.ndim != rank or values.dtype.kind not in "iu" or not values.size:
        found = f"{values.dtype}{list(values.shape)}"
        raise LumoraError(f"{name} must be whole numbers of rank {rank}, and not {found}")
    if values.min() < low or values.max() > high:
        found = f"{values.min()} to {values.max()}"
        raise LumoraError(f"{name} must be from {low} to {high}, not from {found}")
    return values.astype(np.int32)
