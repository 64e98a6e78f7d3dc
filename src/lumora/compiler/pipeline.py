"""From a graph to a finished plan, with its kernels' source. A warm start reads this from disk."""

import dataclasses
from collections import defaultdict
from math import prod
from typing import Any

from lumora.compiler.backend import Backend
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.printing import debug, listing
from lumora.compiler.planning.memory import Phase, make_plan
from lumora.compiler.planning.tasks import Storage, arguments, loop_lengths, tasks
from lumora.compiler.search.autotune import optimise
from lumora.compiler.search.tuner import Tuner, print_phases
from lumora.compiler.tiling.instructions import addends
from lumora.graph import index as ix
from lumora.graph.atomic import atomic
from lumora.graph.index import Sizes
from lumora.graph.node import Graph
from lumora.records.store import program_key
from lumora.runtime.reports.report import KernelReport


def compile_graph(
    graph: Graph, sizes: Sizes, backend: Backend, seconds: float | None, more: bool, limit: float
) -> dict[str, Any]:
    # A warm start has only the traced graph, so everything that is stored refers to that one.
    guarded, name = atomic(graph), program_key(graph, sizes, limit)
    debug(1, "graph", guarded)
    # Cuts, forms and schedules come first and together, for each is judged by the others.
    division, searched, default, tried = optimise(
        guarded, name, sizes, backend, seconds, more, limit
    )
    steps, panels, _ = division.partition
    # Lines are kept as positions of nodes: an edit that only moves code finds this plan again.
    positions = {node.line: i for i, node in enumerate(graph.nodes(deep=True))}
    names = {tuner.region.key: f"kernel{i}" for i, tuner in enumerate(division.runs)}
    lines, reads = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
    writers: dict[Storage, str] = {}
    for (built, storage), _ in tasks(steps):
        key, results = built.region.key, len(built.region.targets)
        lines[key].update(positions[line] for line in built.lines if line in positions)
        reads[key].update(writers[s.final] for s in storage[results:] if s.final in writers)
        writers |= {s.final: names[key] for s in storage[:results]}

    sources: list[str] = []
    phases, reports, scratch_bytes = {}, [], 0
    for tuner, runs in division.runs.items():
        printed, key = print_phases(tuner.best, backend), tuner.region.key
        parts = enumerate(tuner.best.phases, len(sources))
        phases[key] = [Phase(number, *part) for number, part in parts]
        sources += [source for _, source in printed]
        scratch_bytes = max(scratch_bytes, *(kernel.scratch_bytes for kernel, _ in printed))
        source = "\n".join(source for _, source in printed)
        report = _describe(names[key], tuner, runs, tried[tuner], source)
        links = {"lines": sorted(lines[key]), "reads": sorted(reads[key])}
        reports.append(dataclasses.asdict(report) | links)
        debug(1, report.name, report.region, *report.rules, report.tiles)
        debug(2, "loops", *(kernel for kernel, _ in printed))
        debug(3, "source", source)

    # Memory is placed last: a split reduction brings buffers of its own.
    plan = make_plan(steps, phases, [*sizes, *loop_lengths(graph)])
    debug(1, "plan", plan)
    traced = {node: i for i, node in enumerate(arguments(graph))}
    return {
        "plan": plan,
        "sources": sources,
        "scratch_bytes": scratch_bytes,
        "arguments": [(traced[node], panels.get(node)) for node in arguments(guarded)],
        "kernels": reports,
        "records": [tuner.key for tuner in division.runs],
        "searched": searched,
        "default_search": default,
    }


def _describe(
    name: str, tuner: Tuner, runs: int, tried: list[float | None], source: str
) -> KernelReport:
    def points(axes: set[ex.Axis]) -> int:
        return prod(ix.concrete(tuple(axis.extent for axis in axes), tuner.space.sizes))

    exprs, winner = tuner.region.exprs, tuner.winner
    sums = [term for x in exprs if x.op == "sum" for term in addends(x.args[0]) if term.op == "mul"]
    loads = {x.attr.buffer: points(ex.axes_of(x)) for x in exprs if x.op == "load"}
    return KernelReport(
        name=name,
        runs=runs,
        lines=(),
        reads=(),
        rules=tuner.best.form.rules,
        schedule=tuner.best.taken,
        tried=tried,
        seconds=tuner.seconds,
        measured=winner is not None,
        error=winner.error if winner else None,
        error_as_written=winner.as_written if winner else None,
        flops=sum(2 * points(ex.axes_of(x)) for x in sums),
        bytes=sum(min(count * b.dtype.itemsize, b.nbytes) for b, count in loads.items()),
        region=str(tuner.region),
        tiles="\n".join(listing(program) for _, program in tuner.best.phases),
        source=source,
        phases=len(tuner.best.phases),
    )
