"""Finds a graph's executable in the cache, or has the autotuner and the pipeline make it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from lumora.compiler.backend import Backend, Launch, machine_key
from lumora.compiler.executable import Executable
from lumora.compiler.search.progress import ProgressBar
from lumora.graph.index import Sizes
from lumora.graph.node import Graph, structure
from lumora.records.database import last_import
from lumora.runtime.devices import cached_limits
from lumora.runtime.options import Options
from lumora.storage import cache_entry, code_version, digest
from lumora.storage.cache import read_cached_json, write_cached_json

if TYPE_CHECKING:
    from lumora.compiler.laws.apply import AppliedLaw


class CachedPlan(NamedTuple):
    """An executable, and how it came about."""

    executable: Executable
    kernel_reports: list[dict[str, Any]]
    fusion: tuple[list[str], bool, list[list[str]], list[list[str]]]  # Its `FusionChoices`.
    # A hash of the graph that the laws gave, if any was used. They may read the weights' values.
    rewritten: str | None
    record_keys: list[str]  # Those of its regions' tuning records.
    tuned_sizes: list[int]
    searched_seconds: float
    records_imported: str | None  # A later import of tuning records invalidates the plan.


class ReadyPlan(NamedTuple):
    cached: CachedPlan
    graph: Graph  # The one that the executable's slots refer to.
    laws: Sequence["AppliedLaw"]
    launch: Launch | None = None


def plan_for(
    graph: Graph,
    sizes: Sizes,
    backend: Backend,
    options: Options,
    extra_search: float | None = None,
    load: bool = True,
    allows_checks: bool = True,
) -> ReadyPlan:
    """The cached plan, if it was tuned for at least the requested budget, or else a new one."""
    budget, memory_limit = options.seconds, options.memory or inf
    version = code_version("graph", "compiler", "runtime", "backends/printing.py")
    key = digest(
        structure(graph, sizes), machine_key(backend), version, memory_limit, allows_checks
    )
    path, imported = cache_entry("plans", key, ".json"), last_import()
    if extra_search is None and (fields := read_cached_json(path)):
        cached = _from_json(fields)
        is_current = cached.searched_seconds >= budget and cached.records_imported == imported
        if is_current and (found := _with_graph(cached, graph, allows_checks)):
            rehearse = cached.searched_seconds > 0
            launch = cached.executable.load(found.graph, backend, rehearse) if load else None
            return found._replace(launch=launch)

    with ProgressBar() as progress:
        # A warm start needs none of these, and they are slow to import.
        from lumora.compiler.pipeline import Pipeline
        from lumora.compiler.search.autotune import autotune
        from lumora.runtime.describe import kernel_reports, print_for_debugging

        with suppress(OSError):  # An interrupted search's results then reach the next compile.
            path.unlink()
        pipeline = Pipeline(graph, sizes, backend, allows_checks)
        is_extra = extra_search is not None
        budget = budget if extra_search is None else extra_search
        pipeline.builds_ahead = load and not budget
        limits = partial(cached_limits, backend)
        tuned = autotune(pipeline, budget, memory_limit, progress, limits, is_extra)
        progress.start_building(len(tuned.best.runs))
        work = pipeline.compile(tuned.best.choices._replace(rehearse=tuned.searched_seconds > 0))
        executable, rewritten = work.executable, work.rewritten
        print_for_debugging(pipeline, tuned, executable)
        flipped, save_memory, layouts, _ = tuned.best.fusion
        layout_pairs = [list(pair) for pair in sorted(layouts)]
        algorithm_pairs = [list(pair) for pair in sorted(work.algorithms.taken.items())]
        plan = CachedPlan(
            executable,
            kernel_reports(pipeline, tuned, executable),
            fusion=(sorted(flipped), save_memory, layout_pairs, algorithm_pairs),
            rewritten=digest(structure(rewritten.graph)) if rewritten.applied else None,
            record_keys=[tuner.key for tuner in tuned.best.runs],
            tuned_sizes=list(sizes.values()),
            searched_seconds=tuned.searched_seconds,
            records_imported=imported,
        )
        plan = _from_json(write_cached_json(path, plan))
        work.executable = plan.executable  # A cold start loads exactly what a warm one will.
        launch = work.run(pipeline.passes.loading).launch if load else None
        return ReadyPlan(plan, rewritten.graph, rewritten.applied, launch)


def _with_graph(cached: CachedPlan, graph: Graph, allows_checks: bool) -> ReadyPlan | None:
    """Applies the same laws again. None if they give another graph for these weights."""
    if cached.rewritten is None:
        return ReadyPlan(cached, graph, ())
    from lumora.compiler.laws.apply import apply_laws  # Most warm starts do not need it.

    chosen = {name: algorithm for name, algorithm in cached.fusion[3]}
    graph, applied, *_ = apply_laws(graph, lambda name, *_: chosen.get(name, ""), allows_checks)
    return (
        ReadyPlan(cached, graph, applied) if digest(structure(graph)) == cached.rewritten else None
    )


def _from_json(fields: list[Any]) -> CachedPlan:
    return CachedPlan(Executable.from_json(fields[0]), *fields[1:])
