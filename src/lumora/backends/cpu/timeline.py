"""Room for the pool to note when each worker ran tiles, and the spans that its notes amount to."""

from collections.abc import Iterator

import numpy as np

from lumora.compiler.backend import Span
from lumora.graph.dtypes import Array

MOST_NOTES = 1 << 18  # Of all workers together.


def blank_notes(workers: int) -> Array:
    """For each worker, rows of a kernel, a start and an end."""
    return np.zeros((workers, max(MOST_NOTES // workers, 1), 3), np.int64)


def read_notes(notes: Array) -> Iterator[Span]:
    """All other time was waiting. The timeline ends where the first worker's room did."""
    starts, ends = notes[..., 1], notes[..., 2]
    if not ends.any():
        return
    origin = int(starts[ends > 0].min())
    close = int(min(filter(None, ends[:, -1]), default=ends.max()))
    last_kernel = int(notes[..., 0][ends == close][0])
    for worker, rows in enumerate(notes):
        now = 0
        for kernel, start, end in rows[(rows[:, 2] > 0) & (rows[:, 1] <= close)].tolist():
            if start - origin > now:
                yield Span(worker, kernel, now, start - origin, is_waiting=True)
            now = min(end, close) - origin
            yield Span(worker, kernel, start - origin, now, is_waiting=False)
        if close - origin > now:
            yield Span(worker, last_kernel, now, close - origin, is_waiting=True)
