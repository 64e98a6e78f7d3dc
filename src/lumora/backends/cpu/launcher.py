"""Loads a plan's kernels, and runs the whole plan on the thread pool (`pool.c`) in one call."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lumora.backends.cpu.batches import BuiltKernel
from lumora.backends.cpu.encoding import encode
from lumora.backends.cpu.results import ResultMemory
from lumora.backends.cpu.toolchain import Toolchain
from lumora.compiler.backend import Slots, Span
from lumora.compiler.ir.plan import Plan
from lumora.errors import LumoraError
from lumora.graph.dtypes import Array
from lumora.graph.node import AnyArray

MAX_EVENTS = 1 << 18  # In a trace, of all workers: 6 MiB, and more than a viewer can show.
_BAD_INDEX, _NO_MEMORY, _BAD_LAYOUT, _BAD_COUNT, _FORKED = range(1, 6)  # As in the C files.
_PYTHON_FUNCTIONS = """PyTuple_GetItem PyBytes_AsString PyLong_AsVoidPtr PyLong_FromLong
PyEval_SaveThread PyEval_RestoreThread"""
_TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # It ends an object's header.
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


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
        library = _library(toolchain.build_runtime())
        create = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_char_p)
        self.handle = create(("lumora_shared_pool", library))(threads, _python_table())
        if not self.handle:
            raise MemoryError
        self.threads, self.method = threads, ctypes.cast(library.lumora_method, ctypes.c_void_p)


def _python_table() -> bytes:
    """What `call.c` needs of Python and NumPy."""
    functions = (ctypes.pythonapi[name] for name in _PYTHON_FUNCTIONS.split())
    addresses = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions)
    return _pack(*addresses, id(int), id(np.ndarray), _TYPE_OFFSET)


thread_pool = cache(_ThreadPool)
os.register_at_fork(after_in_child=thread_pool.cache_clear)  # Threads do not survive a fork.


def on_host(array: AnyArray) -> Array:
    """`array` as a contiguous NumPy array. It is copied only if it must be."""
    found = np.asarray(array)
    return found if found.flags.c_contiguous else found.copy()


class CpuLauncher:
    """A loaded plan. It asks for its `pool` at each call, because a forked child has a new one."""

    result_memory = ResultMemory

    def __init__(
        self, pool: Callable[[], _ThreadPool], plan: Plan, kernels: Any, scratch: int, memory: Slots
    ) -> None:
        """`kernels` are what `CpuBackend.build` gave, and `scratch` each worker's bytes."""
        self._pool, self._memory = pool, memory
        addresses = [None if x is None else x.ctypes.data for x in memory]
        functions = [(_address(x, "lumora_tile"), _address(x, "lumora_count")) for x in kernels]
        words = encode(plan.steps, functions, addresses)
        self._words = (ctypes.c_int64 * len(words))(*words)
        self._slots = (ctypes.c_void_p * len(memory))(*addresses)
        open_slots = [slot for slot, x in enumerate(memory) if x is None]
        self._open_slots = (ctypes.c_int64 * len(open_slots))(*open_slots)
        self._sizes = (ctypes.c_int64 * plan.size_count)()
        self._scratch_bytes = scratch
        self._last_bound: tuple[list[int], Callable[..., int]] | None = None
        pool()  # The threads start now, rather than in the first call.

    def bind(
        self, sizes: Sequence[int], takes_addresses: bool = False, trace: Array | None = None
    ) -> Callable[..., int]:
        """The plan at these sizes, as a C function that takes an array for each open slot.

        If it `takes_addresses`, they stand in for the arrays. It returns 0 or an error.
        """
        if len(sizes) > len(self._sizes):
            raise ValueError(f"the plan has only {len(self._sizes)} sizes")
        pool, address = self._pool(), ctypes.addressof
        bound = _pack(  # A `BoundPlan` of `call.c`.
            pool.handle,
            *(address(self._words), len(self._words)),
            *(address(self._slots), address(self._sizes), self._scratch_bytes),
            *(address(self._open_slots), len(self._open_slots)),
            *((0, 0) if trace is None else (trace.ctypes.data, trace.shape[1])),
            *(len(sizes), takes_addresses, *sizes),
        )
        owners = self._memory, self._words, self._slots, self._sizes, self._open_slots, trace
        function: Callable[..., int] = _new_builtin(pool.method, (bound, owners), None)
        return function

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        if spans is not None:
            trace = trace_buffer(self._pool().threads)
            error = self.bind(sizes, trace=trace)(*map(on_host, arrays))
            spans += read_trace(trace)
        else:
            if (last := self._last_bound) is None or last[0] != [*sizes]:
                last = self._last_bound = list(sizes), self.bind(sizes)
            if not (error := last[1](*arrays)):
                return True
            if error in (_BAD_LAYOUT, _FORKED):
                last = self._last_bound = list(sizes), self.bind(sizes)
                error = last[1](*map(on_host, arrays))
        if error == _NO_MEMORY:
            raise MemoryError
        if error not in (0, _BAD_INDEX):
            raise ValueError(f"the plan cannot be launched on {len(arrays)} arrays: error {error}")
        return not error


def _pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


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
