"""From a `.lumora` file to a folder: plan, write the weights, then compile and link the library."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lumora.backends.cpu.machine import usable_cores
from lumora.backends.cpu.toolchain import HEADERS
from lumora.built.folders import HEADER, MODULE, WEIGHTS, check_replaceable, replacing
from lumora.built.header import print_header
from lumora.built.memory import Memory
from lumora.built.processors import SOURCES, Processor
from lumora.built.programs import plan_programs
from lumora.built.standalone import DESCRIPTION, FILES, FORMAT, LIBRARY, VERSION
from lumora.built.tables import print_tables, renamed
from lumora.errors import LumoraError
from lumora.formats.archive import Archive
from lumora.runtime.options import Options


def build(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    processor: str | None = None,
    threads: int | None = None,
    search: float | None = None,
) -> dict[str, Any]:
    """Write a folder that runs the file's programs with no compiler, and give its `model.json`.

    `processor` is a name that the C compiler knows. `search` is seconds, for all programs together.
    """
    seconds = Options("cpu", search, threads).seconds
    target = Path(os.path.realpath(Path(folder).expanduser()))
    check_replaceable(target)
    archive, chosen = Archive(path), Processor(processor)
    if seconds != 0 and chosen.obstacle:
        if search:
            raise LumoraError(
                f"a search runs kernels for {chosen.name}, but {chosen.obstacle}: "
                "search for 0 seconds, or build on such a processor"
            )
        seconds = 0
    backend = chosen.backend(threads and int(threads))
    programs = plan_programs(archive, backend, seconds)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "architecture": chosen.architecture,
        "processor": chosen.name,
        "features": [feature.name for feature in chosen.features],
        "threads": backend.threads,
        "kind": archive.kind,
        "settings": archive.settings,
        "files": [*archive.files],
        "programs": {x.name: {"number": i, **x.describe()} for i, x in enumerate(programs)},
    }
    buckets = [bucket for program in programs for bucket in program.buckets]
    with replacing(target) as new:
        with (new / WEIGHTS).open("wb") as file:
            memory = Memory(file, (pair for bucket in buckets for pair in bucket.held.items()))
        tables = print_tables(programs, memory, chosen, backend.threads, json.dumps(description))
        _link(chosen, (x for bucket in buckets for x in bucket.sources), tables, new / LIBRARY)
        description["library_sha256"] = hashlib.sha256((new / LIBRARY).read_bytes()).hexdigest()
        (new / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", "utf-8")
        (new / HEADER).write_text(print_header(programs, chosen.name), "utf-8")
        shutil.copyfile(SOURCES / "standalone.py", new / MODULE)
        _write_side_files(archive.files, new / FILES)
    return description


def _link(processor: Processor, kernels: Iterable[str], tables: str, library: Path) -> None:
    """Only kernels get the processor's instructions: the rest must run anywhere, to refuse it."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        sources = map(renamed, dict.fromkeys(kernels))
        objects = [*pool.map(processor.toolchain.build_object, sources)]
    arguments = [
        *("-iquote", HEADERS, "-iquote", SOURCES, "-fvisibility=hidden"),
        *("-x", "c", "-", "-x", "none", *objects, "-o", library, "-lm", "-pthread"),
        "-Wl,-Bsymbolic",  # Another folder's library in the process has the same names.
        "-Wl,--no-undefined",
    ]
    processor.baseline.run([*map(str, arguments)], f'#include "runtime.c"\n{tables}')


def _write_side_files(files: Mapping[str, bytes], folder: Path) -> None:
    """The archive has checked that no name leads out of the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
