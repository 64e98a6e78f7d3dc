"""Loads a plan's kernels, and runs the whole plan on the thread pool (`pool.c`) in one call."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lumora.backends.cpu.batches import BuiltKernel
from lumora.backends.cpu.encoding import encode
from lumora.backends.cpu.toolchain import HEADERS, Toolchain
from lumora.compiler.backend import Slots, Span
from lumora.compiler.ir.plan import Plan
from lumora.errors import LumoraError
from lumora.graph.dtypes import Array
from lumora.graph.node import AnyArray

MAX_EVENTS = 1 << 18  # In a trace, of all workers: 6 MiB, and more than a viewer can show.
_NO_MEMORY = 2  # As in `pool.c`.


@cache
def _library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise LumoraError(f"cannot load {error}: set LUMORA_CACHE to another folder") from error


def _address(kernel: BuiltKernel, function: str) -> int:
    found = getattr(_library(kernel.library), kernel.symbol(function))
    return ctypes.cast(found, ctypes.c_void_p).value or 0


class _ThreadPool:
    def __init__(self, toolchain: Toolchain, threads: int) -> None:
        library = _library(toolchain.build((HEADERS / "pool.c").read_text(encoding="utf-8")))
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        library.lumora_pool.restype = pointer
        self.handle = library.lumora_pool(count(threads))
        if not self.handle:
            raise MemoryError
        self.threads, self.lock, self.launch = threads, threading.Lock(), library.lumora_launch
        self.launch.argtypes = [pointer, pointer, count, pointer, pointer, count, pointer, count]


thread_pool = cache(_ThreadPool)
os.register_at_fork(after_in_child=thread_pool.cache_clear)  # Threads do not survive a fork.


def on_host(array: AnyArray) -> Array:
    """`array` as a contiguous, aligned NumPy array. It is copied only if it must be."""
    found = np.asarray(array)
    return found if found.flags.c_contiguous and found.flags.aligned else found.copy()


class CpuLauncher:
    """A loaded plan. It asks for its `pool` at each call, because a forked child has a new one."""

    def __init__(
        self, pool: Callable[[], _ThreadPool], plan: Plan, kernels: Any, scratch: int, memory: Slots
    ) -> None:
        """`kernels` are what `CpuBackend.build` gave, and `scratch` each worker's bytes."""
        self._pool, self._scratch_bytes, self._memory = pool, scratch, memory
        addresses = [None if x is None else x.ctypes.data for x in memory]
        functions = [(_address(x, "lumora_tile"), _address(x, "lumora_count")) for x in kernels]
        words = encode(plan.steps, functions, addresses)
        self._words = (ctypes.c_int64 * len(words))(*words)
        self._slots = (ctypes.c_void_p * len(memory))(*addresses)
        self._argument_slots = [slot for slot, x in enumerate(memory) if x is None]
        self._sizes = (ctypes.c_int64 * plan.size_count)()
        pool()  # The threads start now, rather than in the first call.

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        pool, arguments, words = self._pool(), [*map(on_host, arrays)], self._words
        trace = None if spans is None else trace_buffer(pool.threads)
        log = (None, 0) if trace is None else (trace.ctypes.data, trace.shape[1])
        with pool.lock:
            for slot, array in zip(self._argument_slots, arguments, strict=True):
                self._slots[slot] = array.ctypes.data
            self._sizes[: len(sizes)] = list(sizes)
            call = pool.handle, words, len(words), self._slots, self._sizes, self._scratch_bytes
            error = pool.launch(*call, *log)
        if error == _NO_MEMORY:
            raise MemoryError
        if spans is not None and trace is not None:
            spans += read_trace(trace)
        return not error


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
