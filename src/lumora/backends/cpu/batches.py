"""Builds many kernels in a few runs of the C compiler, and caches each by its own source.

Starting the compiler, assembler and linker takes longer than compiling a small kernel. So kernels
are joined into one file, with their symbols renamed, and share the library that it becomes.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from math import ceil, inf
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from lumora.backends.cpu.toolchain import Toolchain
from lumora.errors import LumoraError
from lumora.storage.cache import cache_entry, is_intact, read_cached_json, write_cached_json

# This much source takes about twenty times as long as starting the compiler. Larger batches would
# save little more, and would spread less evenly over the cores.
_BATCH_BYTES = 256 << 10
# After each system call, a thread waits this long for a busy one to release the GIL. A batch makes
# dozens, so with Python's usual 5 ms the background builder would wait for over half of its time.
_SWITCH_SECONDS = 1e-4
_EXPORTS = ("lumora_tile", "lumora_count")
# A header, with the macros that are its parameters.
_INCLUSION = re.compile(r'\s*((?:#define .*\n)*#include ".*"\n)')
_DIRECTIVE = re.compile(r"^\s*#\s*(?:define|undef|include)", re.MULTILINE)


class BuiltKernel(NamedTuple):
    """Where a kernel's machine code is. As a path, it stands for its library."""

    library: Path
    key: str

    def __fspath__(self) -> str:
        return str(self.library)

    def symbol(self, name: str) -> str:
        """The library's symbol for the function `name` of the kernel's source."""
        return f"{name}_{self.key}"


def build_kernels(
    toolchain: Toolchain, sources: Sequence[str], workers: int
) -> tuple[BuiltKernel, ...]:
    """If a source does not compile, this caches all the others before it raises the error."""
    keys = [toolchain.key(source) for source in sources]
    built = _from_cache(set(keys))
    missing = {key: source for key, source in zip(keys, sources, strict=True) if key not in built}
    errors: list[LumoraError] = []
    if missing:
        with ThreadPoolExecutor(workers) as pool:
            for found in pool.map(partial(_build, toolchain, errors), _batches(missing, workers)):
                built |= found
    if errors:
        raise errors[0]
    return tuple(built[key] for key in keys)


class BackgroundBuilder:
    """Fills the cache on one core, while another chooses the schedules of further kernels."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self._waiting: SimpleQueue[str] = SimpleQueue()
        self._begun: set[str] = set()
        self._pool: ThreadPoolExecutor | None = None

    def add(self, sources: Iterable[str]) -> None:
        for source in sources:
            self._waiting.put(source)
        if self._pool is None:
            self._pool = ThreadPoolExecutor(1)
            self._pool.submit(self._toolchain.build_runtime)  # Loading any kernel needs it.
        self._pool.submit(self._build_waiting)

    def finish(self, sources: Sequence[str], workers: int) -> None:
        """Builds those of `sources` that are not started, while the current batch finishes."""
        if pool := self._pool:
            self._take_waiting()
            with pool, suppress(LumoraError):
                build_kernels(self._toolchain, [*{*sources} - self._begun], workers)
            self._pool = None

    def _take_waiting(self, limit: float = inf) -> set[str]:
        sources: set[str] = set()
        with suppress(Empty):
            while sum(map(len, sources)) < limit:
                sources.add(self._waiting.get_nowait())
        return sources

    def _build_waiting(self) -> None:
        """Takes small batches, because other cores cannot help with a batch once it is taken."""
        while taken := self._take_waiting(_BATCH_BYTES / 8):
            self._begun = taken
            # The build that needs the kernel reports the error.
            with _quick_thread_switches(), suppress(LumoraError):
                build_kernels(self._toolchain, [*taken], workers=1)


@contextmanager
def _quick_thread_switches() -> Iterator[None]:
    """Among concurrent uses, only the first changes Python's setting and restores it."""
    before = sys.getswitchinterval()
    if before <= 2 * _SWITCH_SECONDS:
        yield
        return
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def _entry(key: str) -> Path:
    """The file that names the library in which a kernel is."""
    return cache_entry("kernels", key, ".json")


def _from_cache(keys: Iterable[str]) -> dict[str, BuiltKernel]:
    found, is_usable = {}, cache(is_intact)
    for key in keys:
        library_key = read_cached_json(_entry(key))
        if library_key is not None and is_usable("kernels", f"{library_key}.so"):
            found[key] = BuiltKernel(cache_entry("kernels", library_key, ".so"), key)
    return found


def _batches(sources: Mapping[str, str], workers: int) -> list[dict[str, str]]:
    """Batches of about equal length, the longest first."""
    alone = {key for key, source in sources.items() if _DIRECTIVE.search(_split(source)[1])}
    shared = sorted(sources.keys() - alone, key=lambda key: (-len(sources[key]), key))
    rounds = ceil(sum(len(sources[key]) for key in shared) / (_BATCH_BYTES * workers))
    batches: list[dict[str, str]] = [{} for _ in range(max(rounds, 1) * workers)]

    def length(batch: Mapping[str, str]) -> int:
        return sum(map(len, batch.values()))

    for key in shared:
        min(batches, key=length)[key] = sources[key]
    # These are built alone, because the macros that they define would leak into later kernels.
    batches += [{key: sources[key]} for key in sorted(alone)]
    return sorted(filter(None, batches), key=length, reverse=True)


def _split(source: str) -> tuple[list[str], str]:
    """The inclusions at the top of `source`, and the rest of it."""
    inclusions, position = [], 0
    while found := _INCLUSION.match(source, position):
        inclusions.append(found[1])
        position = found.end()
    return inclusions, source[position:]


def _joined(batch: Mapping[str, str]) -> str:
    """One file that includes each header once, and gives each kernel symbols of its own."""
    inclusions: dict[str, None] = {}
    bodies = []
    for key, source in batch.items():
        headers, body = _split(source)
        inclusions |= dict.fromkeys(headers)
        bodies += [f"#define {name} {name}_{key}\n" for name in _EXPORTS]
        bodies += [body, *(f"\n#undef {name}\n" for name in _EXPORTS)]
    return "".join([*inclusions, *bodies])


def _build(
    toolchain: Toolchain, errors: list[LumoraError], batch: Mapping[str, str]
) -> dict[str, BuiltKernel]:
    """The kernels of `batch` that compile. It adds the others' errors to `errors`."""
    source = _joined(batch)
    try:
        library = toolchain.build(source)
    except LumoraError as error:
        if len(batch) == 1:
            errors.append(error)
            return {}
        apart = (_build(toolchain, errors, {key: batch[key]}) for key in batch)
        return {key: kernel for built in apart for key, kernel in built.items()}
    library_key = toolchain.key(source)
    for key in batch:
        write_cached_json(_entry(key), library_key)
    return {key: BuiltKernel(library, key) for key in batch}
