"""Builds a folder from a `.lumora` file: plans, writes the weights, then compiles and links."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lumora.backends.cpu.machine import usable_cores
from lumora.backends.cpu.toolchain import HEADERS
from lumora.built.folders import HEADER, MODULE, WEIGHTS, check_replaceable, replacing
from lumora.built.header import print_header
from lumora.built.processors import SOURCES, TargetProcessor
from lumora.built.programs import plan_programs
from lumora.built.standalone import DESCRIPTION, FILES, FORMAT, LIBRARY, VERSION
from lumora.built.tables import print_tables, with_unique_symbols
from lumora.built.weights_file import WeightsFile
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
    """Writes a folder that runs the file's programs with no compiler. Returns its `model.json`.

    `processor` is a name that the C compiler knows. `search` is seconds, for all programs together.
    """
    seconds = Options("cpu", search, threads).seconds
    target = Path(os.path.realpath(Path(folder).expanduser()))
    check_replaceable(target)
    archive, cpu = Archive(path), TargetProcessor(processor)
    if seconds != 0 and cpu.why_not_runnable:
        if search:
            raise LumoraError(
                f"a search runs kernels for {cpu.name}, but {cpu.why_not_runnable}: "
                "search for 0 seconds, or build on such a processor"
            )
        seconds = 0
    backend = cpu.backend(threads and int(threads))
    programs = plan_programs(archive, backend, seconds)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "architecture": cpu.architecture,
        "processor": cpu.name,
        "features": [feature.name for feature in cpu.features],
        "threads": backend.threads,
        "kind": archive.kind,
        "settings": archive.settings,
        "files": [*archive.files],
        "programs": {x.name: {"number": i, **x.describe()} for i, x in enumerate(programs)},
    }
    buckets = [bucket for program in programs for bucket in program.buckets]
    with replacing(target) as staging:
        with (staging / WEIGHTS).open("wb") as file:
            weights = WeightsFile(file, (x for bucket in buckets for x in bucket.layouts.items()))
        tables = print_tables(programs, weights, cpu, backend.threads, json.dumps(description))
        library = staging / LIBRARY
        _link(cpu, (x for bucket in buckets for x in bucket.sources), "".join(tables), library)
        description["library_sha256"] = hashlib.sha256(library.read_bytes()).hexdigest()
        (staging / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", "utf-8")
        (staging / HEADER).write_text("\n".join(print_header(programs, cpu.name)), "utf-8")
        shutil.copyfile(SOURCES / "standalone.py", staging / MODULE)
        for name, content in archive.files.items():  # `Archive` has rejected path traversal.
            (staging / FILES / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / FILES / name).write_bytes(content)
    return description


def _link(processor: TargetProcessor, kernels: Iterable[str], tables: str, library: Path) -> None:
    """Only kernels use the processor's features. The runtime must run anywhere, to check them."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        sources = map(with_unique_symbols, dict.fromkeys(kernels))
        objects = [*pool.map(processor.toolchain.build_object, sources)]
    arguments = [
        *("-iquote", HEADERS, "-iquote", SOURCES, "-fvisibility=hidden"),
        *("-x", "c", "-", "-x", "none", *objects, "-o", library, "-lm", "-pthread"),
        "-Wl,-Bsymbolic",  # Another folder's library in the process has the same names.
        "-Wl,--no-undefined",
    ]
    processor.baseline.run([*map(str, arguments)], f'#include "runtime.c"\n{tables}')
