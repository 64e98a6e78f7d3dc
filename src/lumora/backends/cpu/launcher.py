"""Hands a plan to the thread pool in one foreign call."""

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from lumora.backends.cpu.toolchain import HEADERS, Toolchain
from lumora.errors import LumoraError
from lumora.graph.dtypes import Array
from lumora.graph.node import Memory
from lumora.plan.backend import Span
from lumora.plan.plan import Plan, Repeat, Run

_NO_MEMORY = 2


@cache
def _library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise LumoraError(f"cannot load {error}: set LUMORA_CACHE to another folder") from error


class _Pool:
    def __init__(self, toolchain: Toolchain, threads: int) -> None:
        library = _library(toolchain.build((HEADERS / "pool.c").read_text(encoding="utf-8")))
        library.lumora_pool.restype = pointer = ctypes.c_void_p
        self.handle = library.lumora_pool(ctypes.c_int64(threads))
        if not self.handle:
            raise MemoryError
        self.launch = library.lumora_launch
        self.launch.argtypes = [pointer, pointer, ctypes.c_int64, pointer, pointer, ctypes.c_int64]
        self.lock = threading.Lock()


_pool = cache(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)  # Threads do not survive a fork.


def on_host(array: Memory) -> Array:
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
        self._pool_key, self._scratch_bytes, self._memory = (
            (toolchain, threads),
            scratch_bytes,
            memory,
        )
        words = _encode(plan.steps, [_library(path) for path in binaries])
        self._words = (ctypes.c_int64 * len(words))(*words)
        self._slots = (ctypes.c_void_p * len(memory))(
            *(x if x is None else x.ctypes.data for x in memory)
        )
        self._open = [slot for slot, x in enumerate(memory) if x is None]
        self._sizes = (ctypes.c_int64 * plan.size_count)()
        _pool(*self._pool_key)

    def __call__(
        self, arrays: Sequence[Memory], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        pool, held = _pool(*self._pool_key), [*map(on_host, arrays)]
        with pool.lock:
            for slot, array in zip(self._open, held, strict=True):
                self._slots[slot] = array.ctypes.data
            self._sizes[: len(sizes)] = list(sizes)
            words = self._words
            error = pool.launch(
                pool.handle, words, len(words), self._slots, self._sizes, self._scratch_bytes
            )
        if error == _NO_MEMORY:
            raise MemoryError
        return not error


def _encode(steps: Sequence[Run | Repeat], libraries: Sequence[ctypes.CDLL]) -> list[int]:
    """The `Run` and `Repeat` structures of `pool.c`."""
    words: list[int] = []
    wave = 0  # The runs since the last barrier.
    for step in steps:
        if isinstance(step, Repeat):
            body = _encode(step.body, libraries)
            words += [1, step.turn, step.length, len(body), *body]
            continue
        functions = libraries[step.kernel].lumora_tile, libraries[step.kernel].lumora_count
        words += [0, *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)]
        waits = any(wait.back <= wave for wait in step.waits)
        wave = 1 if waits else wave + 1
        words += [waits, len(step.operands), len(step.sizes)]
        words += [*(word for operand in step.operands for word in operand), *step.sizes]
    return words
