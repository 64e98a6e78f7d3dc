"""Describes what the compiler has just made: for a report, and for `LUMORA_DEBUG`."""

import os
import sys
from collections import defaultdict
from dataclasses import asdict
from itertools import islice
from math import prod
from typing import Any

from lumora.compiler.executable import Executable
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.dot_matching import addends
from lumora.compiler.ir.printing import listing
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.steps import Storage, kernel_calls
from lumora.compiler.search.autotune import TuningResult
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.graph import index as ix
from lumora.runtime.reports.kernel_report import KernelReport


def kernel_reports(
    pipeline: Pipeline, tuned: TuningResult, executable: Executable
) -> list[dict[str, Any]]:
    """The fields of each `KernelReport`, as the cache keeps them.

    Lines are given as positions of nodes, so that a cached plan survives an edit that moves code.
    """
    positions = {node.line: i for i, node in enumerate(pipeline.graph.nodes(deep=True))}
    names = {tuner.region.key: f"kernel{i}" for i, tuner in enumerate(tuned.best.runs)}
    lines, reads = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
    writers: dict[Storage, str] = {}
    for call, _ in kernel_calls(pipeline.fuse(tuned.best.fusion).steps):
        key, storage, results = call.region.key, [x.actual for x in call.storage], len(call.written)
        lines[key].update(positions[line] for line in call.lines if line in positions)
        reads[key].update(writers[x] for x in storage[results:] if x in writers)
        writers |= dict.fromkeys(storage[:results], names[key])

    reports, sources = [], iter(executable.sources)
    for tuner, runs in tuned.best.runs.items():
        key, winner, tiled = tuner.region.key, tuner.winner, tuner.best.tiled
        flops, nbytes = _flops_and_bytes(tuner)
        report = KernelReport(
            name=names[key],
            runs=runs,
            lines=(),
            reads=sorted(reads[key]),
            rules=tiled.form.rules,
            schedule=tuner.best.taken,
            tried=tuned.timings[tuner],
            seconds=tuner.seconds,
            measured=winner is not None,
            error=winner.error if winner else None,
            error_as_written=winner.as_written if winner else None,
            flops=flops,
            bytes=nbytes,
            region=str(tuner.region),
            tiles="\n".join(listing(program) for program in tiled.programs),
            source="\n".join(islice(sources, len(tiled.programs))),
            phases=len(tiled.programs),
        )
        reports.append(asdict(report) | {"lines": sorted(lines[key])})
    return reports


def _flops_and_bytes(tuner: RegionTuner) -> tuple[int, int]:
    """Only sums of products count as arithmetic, and each buffer is read or written once."""

    def points(x: ex.Expr) -> int:
        return prod(ix.concrete(tuple(axis.extent for axis in ex.axes_of(x)), tuner.space.sizes))

    terms = (term for x in tuner.region.exprs if x.op == "sum" for term in addends(x.args[0]))
    elements = {x.attr.buffer: points(x) for x in tuner.region.exprs if x.op == "load"}
    nbytes = sum(min(n * buffer.dtype.itemsize, buffer.nbytes) for buffer, n in elements.items())
    return sum(2 * points(term) for term in terms if term.op == "mul"), nbytes


def print_for_debugging(pipeline: Pipeline, tuned: TuningResult, executable: Executable) -> None:
    """`LUMORA_DEBUG=1` prints the graph, regions, tiles and plan. 2 adds loops, and 3 source."""
    setting = os.environ.get("LUMORA_DEBUG") or "0"
    if not (level := int(setting) if setting.isdecimal() else 1):
        return

    def show(title: str, *parts: object) -> None:
        print(f"== {title}", *map(listing, parts), sep="\n", file=sys.stderr)

    show("graph", pipeline.graph)
    for i, tuner in enumerate(tuned.best.runs):
        tiles = tuner.best.tiled.programs
        show(f"kernel{i}", tuner.region, *tuner.best.tiled.form.rules, *tiles)
        if level >= 2:
            show("loops", *map(pipeline.backend.lower, tiles))
    if level >= 3:
        show("source", *executable.sources)
    show("plan", executable.plan)
