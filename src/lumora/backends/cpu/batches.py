"""Builds many kernels in a few runs of the C compiler, and caches each by its own source.

Starting the compiler, assembler and linker takes longer than compiling a small kernel. So kernels
are joined into one file, with their symbols renamed, and share the library that it becomes.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

from lumora.backends.cpu.toolchain import Toolchain
from lumora.errors import LumoraError
from lumora.storage.cache import cache_entry, is_intact, read_cached_json, write_cached_json

# This much source takes about twenty times as long as starting the compiler. Larger batches would
# save little more, and would spread less evenly over the cores.
_BATCH_BYTES = 64 << 10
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
        """What the function that the kernel's source calls `name` is called in the library."""
        return f"{name}_{self.key}"


def build_kernels(
    toolchain: Toolchain, sources: Sequence[str], workers: int
) -> tuple[BuiltKernel, ...]:
    """If a source does not compile, this caches all the others before it raises the error."""
    keys = [toolchain.key(source) for source in sources]
    built = _from_cache(set(keys))
    missing = {key: source for key, source in zip(keys, sources, strict=True) if key not in built}
    if missing:
        with ThreadPoolExecutor(workers) as pool:
            jobs = [pool.submit(_build, toolchain, x) for x in _batches(missing, workers)]
            try:
                for job in jobs:
                    job.exception()  # This waits for it, and raises nothing.
            finally:  # After Ctrl-C, no further compiler starts.
                pool.shutdown(cancel_futures=True)
        for job in jobs:
            built |= job.result()
    return tuple(built[key] for key in keys)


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
    # The macros that these define would reach the kernels after them.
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


def _build(toolchain: Toolchain, batch: Mapping[str, str]) -> dict[str, BuiltKernel]:
    source = _joined(batch)
    try:
        library = toolchain.build(source)
    except LumoraError:
        if len(batch) == 1:
            raise
        return _build_apart(toolchain, batch)
    library_key = toolchain.key(source)
    for key in batch:
        write_cached_json(_entry(key), library_key)
    return {key: BuiltKernel(library, key) for key in batch}


def _build_apart(toolchain: Toolchain, batch: Mapping[str, str]) -> dict[str, BuiltKernel]:
    built: dict[str, BuiltKernel] = {}
    errors = []
    for key, source in batch.items():
        try:
            built |= _build(toolchain, {key: source})
        except LumoraError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return built
