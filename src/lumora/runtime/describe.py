"""Describes what the compiler has just made: for a report, and for `LUMORA_DEBUG`."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from lumora.compiler.algebra.extract import AS_WRITTEN
from lumora.compiler.backend import Backend
from lumora.compiler.choices import FusionChoices
from lumora.compiler.compilation import TiledRegion
from lumora.compiler.executable import Executable
from lumora.compiler.ir.crossing import shared_values
from lumora.compiler.ir.printing import listing
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.steps import Storage, kernel_calls
from lumora.compiler.search.autotune import TuningResult
from lumora.graph.index import Sizes
from lumora.graph.node import Graph
from lumora.runtime.reports import work
from lumora.runtime.reports.harness import harness_for
from lumora.runtime.reports.kernel_report import KernelReport
from lumora.runtime.reports.schedule_words import buffers_in_words, schedule_in_words


def kernel_reports(
    pipeline: Pipeline, tuned: TuningResult, executable: Executable
) -> list[dict[str, Any]]:
    """The fields of each `KernelReport`, as the cache keeps them.

    Lines are given as positions of nodes, so that a cached plan survives an edit that moves code.
    Rules are left to `RuleFinder`, since finding them takes longer than applying them did.
    """
    graph = pipeline.fuse(tuned.best.fusion).rewritten.graph
    positions = {node.line: i for i, node in enumerate(graph.nodes(deep=True))}
    names = {tuner.region.key: f"kernel{i}" for i, tuner in enumerate(tuned.best.runs)}
    lines, reads = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
    writers: dict[Storage, str] = {}
    for call, _ in kernel_calls(pipeline.fuse(tuned.best.fusion).steps):
        key, storage, results = call.region.key, [x.actual for x in call.storage], len(call.written)
        lines[key].update(positions[line] for line in call.lines if line in positions)
        reads[key].update(writers[x] for x in storage[results:] if x in writers)
        writers |= dict.fromkeys(storage[:results], names[key])

    reports, sources, backend = [], iter(executable.sources), pipeline.backend
    for tuner, runs in tuned.best.runs.items():
        key, winner, tiled = tuner.region.key, tuner.winner, tuner.best.tiled
        region, sizes = tuner.region, tuner.space.sizes
        own_sources = list(islice(sources, len(tiled.programs)))
        touched = work.bytes_touched(region, sizes)
        cold = {x: n for x, n in touched.items() if tuner.space.is_cold and x.scope != "data"}
        # Count the cheapest form: a rewrite may save arithmetic, but any that it adds is overhead.
        forms = [region, tiled.form.region]
        if tuner.best.taken.get("crossed"):
            forms.append(replace(forms[-1], values=tuple(shared_values(forms[-1]))))
        flops = min(work.flops(form, sizes) for form in forms)
        blocks_run = work.share_of_blocks_run(tiled.programs[0], sizes)
        report = KernelReport(
            name=names[key],
            runs=runs,
            lines=(),
            reads=sorted(reads[key]),
            find_rules=list,
            schedule=tuner.best.taken,
            tried=tuned.timings[tuner],
            seconds=tuner.seconds,
            measured=winner is not None,
            error=winner.error if winner else None,
            error_as_written=winner.as_written if winner else None,
            flops=round(flops * blocks_run),
            bytes=touched.total(),
            region=str(tuner.region),
            tiles="\n".join(listing(program) for program in tiled.programs),
            source="\n".join(own_sources),
            phases=len(tiled.programs),
            buffers=buffers_in_words([x.buffer for x in region.targets], region.buffers, sizes),
            schedule_in_words=schedule_in_words(tiled.programs, sizes, backend.target.workers),
            peak_multiple=_peak_multiple(tiled, own_sources[0]),
            skips_by_data=work.skips_by_data(tiled.programs[0]),
            harness=harness_for(backend, executable, tiled, own_sources, sizes, cold),
        )
        reports.append(
            vars(report) | {"lines": sorted(lines[key]), "find_rules": (key, _form(tiled))}
        )
    return reports


def _form(tiled: TiledRegion) -> str:
    return str(tiled.decisions.taken.get("form", AS_WRITTEN))


class RuleFinder:
    """Finds the rewrite rules behind a cached plan's kernels, by making their regions again."""

    def __init__(self, graph: Graph, sizes: Sizes, backend: Backend, fusion: Sequence[Any]) -> None:
        flipped, save_memory, *answers = fusion
        layouts, algorithms = (frozenset(map(tuple, pairs)) for pairs in answers)
        self._fusion = FusionChoices(frozenset(flipped), save_memory, layouts, algorithms)
        self._pipeline = Pipeline(graph, sizes, backend)

    def rules(self, region_key: str, form: str) -> list[str]:
        if form == AS_WRITTEN:
            return []
        region = self._pipeline.fuse(self._fusion).regions[region_key]
        return [*self._pipeline.equivalent_forms(region)[form].rules]


def _peak_multiple(tiled: TiledRegion, source: str) -> int | None:
    """The multiply-adds per lane of the kernel's widest dot instruction. None for tensor cores."""
    program = tiled.programs[0]
    if getattr(program, "matmuls", None):
        return None
    return max((dot.group for dot in program.dots if f"{dot.name}(" in source), default=1)


def print_for_debugging(pipeline: Pipeline, tuned: TuningResult, executable: Executable) -> None:
    """`LUMORA_DEBUG=1` prints the graph, regions, tiles and plan. 2 adds loops, and 3 source."""
    setting = os.environ.get("LUMORA_DEBUG") or "0"
    if not (level := int(setting) if setting.isdecimal() else 1):
        return

    def show(title: str, *parts: object) -> None:
        print(f"== {title}", *map(listing, parts), sep="\n", file=sys.stderr)

    show("graph", pipeline.fuse(tuned.best.fusion).rewritten.graph)
    for i, tuner in enumerate(tuned.best.runs):
        tiles = tuner.best.tiled.programs
        show(f"kernel{i}", tuner.region, *tuner.best.tiled.form.rules, *tiles)
        if level >= 2:
            show("loops", *map(pipeline.backend.lower, tiles))
    if level >= 3:
        show("source", *executable.sources)
    show("plan", executable.plan)
