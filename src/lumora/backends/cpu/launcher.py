"""Hands a plan to the thread pool in one foreign call."""

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from lumora.backends.cpu.encoding import encode
from lumora.backends.cpu.timeline import blank_notes, read_notes
from lumora.backends.cpu.toolchain import HEADERS, Toolchain
from lumora.compiler.backend import Span
from lumora.compiler.ir.plan import Plan
from lumora.errors import LumoraError
from lumora.graph.dtypes import Array
from lumora.graph.node import AnyArray

_NO_MEMORY = 2


@cache
def _library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise LumoraError(f"cannot load {error}: set LUMORA_CACHE to another folder") from error


def _functions(path: Path) -> tuple[int, int]:
    library = _library(path)
    tile, count = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (library.lumora_tile, library.lumora_count)
    )
    return tile, count


class _Pool:
    def __init__(self, toolchain: Toolchain, threads: int) -> None:
        library = _library(toolchain.build((HEADERS / "pool.c").read_text(encoding="utf-8")))
        library.lumora_pool.restype = pointer = ctypes.c_void_p
        self.handle = library.lumora_pool(ctypes.c_int64(threads))
        if not self.handle:
            raise MemoryError
        self.launch = library.lumora_launch
        count = ctypes.c_int64
        self.launch.argtypes = [pointer, pointer, count, pointer, pointer, count, pointer, count]
        self.lock = threading.Lock()


_pool = cache(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)  # Threads do not survive a fork.


def on_host(array: AnyArray) -> Array:
    found = np.asarray(array)
    return found if found.flags.c_contiguous and found.flags.aligned else found.copy()


class Launcher:
    """A loaded plan. `memory` has an array for each slot, or None where each call brings one."""

    def __init__(
        self,
        toolchain: Toolchain,
        threads: int,
        plan: Plan,
        binaries: Sequence[Path],
        scratch_bytes: int,
        memory: Sequence[Array | None],
    ) -> None:
        self._toolchain, self._threads = toolchain, threads
        self._scratch_bytes, self._memory = scratch_bytes, memory
        addresses = [None if x is None else x.ctypes.data for x in memory]
        words = encode(plan.steps, [*map(_functions, binaries)], addresses)
        self._words = (ctypes.c_int64 * len(words))(*words)
        self._slots = (ctypes.c_void_p * len(memory))(*addresses)
        self._open = [slot for slot, x in enumerate(memory) if x is None]
        self._sizes = (ctypes.c_int64 * plan.size_count)()
        _pool(toolchain, threads)

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        pool, held = _pool(self._toolchain, self._threads), [*map(on_host, arrays)]
        notes = None if spans is None else blank_notes(self._threads)
        room = (None, 0) if notes is None else (notes.ctypes.data, notes.shape[1])
        with pool.lock:
            for slot, array in zip(self._open, held, strict=True):
                self._slots[slot] = array.ctypes.data
            self._sizes[: len(sizes)] = list(sizes)
            words = self._words
            error = pool.launch(
                pool.handle, words, len(words), self._slots, self._sizes, self._scratch_bytes, *room
            )
        if error == _NO_MEMORY:
            raise MemoryError
        if spans is not None and notes is not None:
            spans += read_notes(notes)
        return not error
