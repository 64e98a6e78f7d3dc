"""Tracing: the buffer in which workers log when they ran tiles, and the timeline that it gives."""

from collections.abc import Iterator

import numpy as np

from lumora.compiler.backend import Span
from lumora.graph.dtypes import Array

MAX_EVENTS = 1 << 18  # Of all workers together: 6 MiB, and more than a viewer can show.


def trace_buffer(workers: int) -> Array:
    """For each worker, rows of a kernel's number, a start and an end. Unused rows stay zero."""
    return np.zeros((workers, max(MAX_EVENTS // workers, 1), 3), np.int64)


def read_trace(trace: Array) -> Iterator[Span]:
    """Gaps between events are waits. The timeline ends when the first worker's buffer is full."""
    kernels, starts, ends = np.moveaxis(trace, -1, 0)
    if not ends.any():
        return
    origin = int(starts[ends > 0].min())
    close = int(min(filter(None, ends[:, -1]), default=ends.max()))
    for worker, rows in enumerate(trace):
        now = 0
        for kernel, start, end in rows[(ends[worker] > 0) & (starts[worker] <= close)].tolist():
            if start - origin > now:
                yield Span(worker, kernel, now, start - origin, is_waiting=True)
            now = min(end, close) - origin
            yield Span(worker, kernel, start - origin, now, is_waiting=False)
        if close - origin > now:
            yield Span(worker, int(kernels[ends == close][0]), now, close - origin, is_waiting=True)
