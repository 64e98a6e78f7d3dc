"""Rows of token ids in padded batches of similar length, which one program serves."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.kinds import MAX_CALL_ROWS

# Scratch memory is planned for the largest call, so a model with thousands of positions takes
# fewer rows at a time. Below `_MIN_BATCH` rows, short texts would be bound by reading the weights.
_MAX_TOKENS, _MIN_BATCH = 1 << 16, 4
_CALL_TOKENS = 16  # A call reads all weights, which takes as long as computing this many tokens.
_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 128  # The sizes that the kernels are chosen for.


class PaddedBatches:
    """The shapes that a model's program takes: `ids` and, for each row of them, its length."""

    def __init__(self, vocab_size: int, positions: int) -> None:
        self._vocab_size, self._positions = vocab_size, positions
        self._rows = min(max(_MAX_TOKENS // positions, _MIN_BATCH), MAX_CALL_ROWS)
        batch = lm.Dim("batch", max=self._rows, buckets=())
        self.row_axes = {0: batch}
        self.token_axes = {0: batch, 1: lm.Dim("length", max=positions, buckets=())}
        ids = np.zeros((min(_TYPICAL_BATCH, self._rows), min(_TYPICAL_LENGTH, positions)), np.int32)
        self.example = ids, np.full(len(ids), ids.shape[1], np.int32)

    def checked(
        self, ids: ArrayLike, lengths: ArrayLike | None
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """A caller's batch. Without `lengths`, no row has padding."""
        ids = checked_integers("ids", ids, rank=2, low=0, high=self._vocab_size - 1)
        rows, length = ids.shape
        if rows > MAX_CALL_ROWS or length > self._positions:
            limit = MAX_CALL_ROWS, self._positions
            raise LumoraError(f"ids has the shape {ids.shape}, but the limit is {limit}: split it")
        return ids, per_row_integers(
            "lengths", length if lengths is None else lengths, rows, 1, length
        )

    def run(self, program: Callable[..., Any], *batch: NDArray[np.int32]) -> NDArray[np.float32]:
        """The program's result for a checked batch, or its results stacked on a new first axis."""
        parts = [
            np.asarray(program(*(x[start : start + self._rows] for x in batch)))
            for start in range(0, len(batch[0]), self._rows)
        ]
        return np.concatenate(parts, axis=-2)


def batches_by_length(lengths: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The row indices of each batch, longest first, split to minimise padding plus calls."""
    order = np.argsort(-lengths, kind="stable")
    # Dynamic programming: the least cost in tokens from each row on, and its first batch's size.
    costs, counts = np.zeros(len(order) + 1, np.int64), np.zeros(len(order), np.int64)
    for start in reversed(range(len(order))):
        rest = costs[start + 1 : start + 1 + MAX_CALL_ROWS]
        totals = lengths[order[start]] * np.arange(1, 1 + len(rest)) + rest + _CALL_TOKENS
        counts[start] = len(rest) - totals[::-1].argmin()  # Of equal costs, the largest batch.
        costs[start] = totals[counts[start] - 1]
    start = 0
    while start < len(order):
        yield order[start : start + counts[start]]
        start += counts[start]


def padded(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return batch


def per_row_integers(name: str, given: Any, rows: int, low: int, high: int) -> NDArray[np.int32]:
    """A whole number for each row, or one that stands for all of them."""
    values = checked_integers(name, [given] * rows if type(given) is int else given, 1, low, high)
    if len(values) != rows:
        raise LumoraError(f"ids has {rows} rows, but {name} has {len(values)}: give one for each")
    return values


def checked_integers(name: str, given: Any, rank: int, low: int, high: int) -> NDArray[np.int32]:
    try:
        values = np.asarray(given)
    except ValueError as error:
        raise LumoraError(f"the rows of {name} differ in length: pad them") from error
    if values.ndim != rank or values.dtype.kind not in "iu" or not values.size:
        found = f"{values.dtype}{list(values.shape)}"
        raise LumoraError(f"{name} must be whole numbers of rank {rank}, not {found}")
    if values.min() < low or values.max() > high:
        found = f"{values.min()} to {values.max()}"
        raise LumoraError(f"{name} must be from {low} to {high}, not from {found}")
    return values.astype(np.int32)
