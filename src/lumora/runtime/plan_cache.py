"""Finds a graph's executable in the cache, or has the autotuner and the pipeline make it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple

from lumora.compiler.backend import Backend, Launch, machine_key, open_backend
from lumora.compiler.executable import Executable
from lumora.compiler.search.progress import ProgressBar
from lumora.graph.index import Sizes, high
from lumora.graph.node import Graph, structure
from lumora.records.database import last_import
from lumora.runtime.devices import cached_limits
from lumora.runtime.options import Options
from lumora.storage import cache_entry, code_version, digest
from lumora.storage.cache import read_cached_json, write_cached_json

if TYPE_CHECKING:
    from lumora.compiler.laws.apply import AppliedLaw

# With this many bytes of weights, memory is scarcer than the 0.4 s that a child process takes to
# start, so the compiler runs in one.
LARGE_MODEL_BYTES = 512 << 20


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
    request = PlanRequest(graph, sizes, backend, options, allows_checks)
    if extra_search is None and (ready := request.from_cache(load)):
        return ready
    if extra_search is None and load and _fills_host_memory(graph, backend):
        from lumora.runtime.compiler_process import run_in_child

        run_in_child(_fill_cache, graph, sizes, options, allows_checks)
        if ready := request.from_cache(load):
            return ready
    return request.compile(extra_search, load, builds_ahead=load)


def _fills_host_memory(graph: Graph, backend: Backend) -> bool:
    weight_bytes = sum(prod(map(high, x.shape)) * x.dtype.itemsize for x in graph.leaves("weight"))
    return not getattr(backend, "has_own_memory", False) and weight_bytes >= LARGE_MODEL_BYTES


def _fill_cache(graph: Graph, sizes: Sizes, options: Options, allows_checks: bool) -> None:
    backend = open_backend(options.device, options.threads and int(options.threads))
    ready = PlanRequest(graph, sizes, backend, options, allows_checks).compile(builds_ahead=True)
    backend.build(ready.cached.executable.sources)


class PlanRequest:
    """One graph for one device, and the place of its plan in the cache."""

    def __init__(
        self, graph: Graph, sizes: Sizes, backend: Backend, options: Options, allows_checks: bool
    ) -> None:
        self._graph, self._sizes, self._backend = graph, sizes, backend
        self._budget, self._memory_limit = options.seconds, options.memory or inf
        self._allows_checks, self._imported = allows_checks, last_import()
        version = code_version("graph", "compiler", "runtime", "backends/printing.py")
        program = structure(graph, sizes)
        key = digest(program, machine_key(backend), version, self._memory_limit, allows_checks)
        self._path = cache_entry("plans", key, ".json")

    def from_cache(self, load: bool) -> ReadyPlan | None:
        if not (fields := read_cached_json(self._path)):
            return None
        cached = _from_json(fields)
        if cached.searched_seconds < self._budget or cached.records_imported != self._imported:
            return None
        found = _with_graph(cached, self._graph, self._allows_checks)
        if not (found and load):
            return found
        rehearse = cached.searched_seconds > 0
        return found._replace(launch=cached.executable.load(found.graph, self._backend, rehearse))

    def compile(
        self, extra_search: float | None = None, load: bool = False, builds_ahead: bool = False
    ) -> ReadyPlan:
        with ProgressBar() as progress:
            # A warm start needs none of these, and they are slow to import.
            from lumora.compiler.pipeline import Pipeline
            from lumora.compiler.search.autotune import autotune
            from lumora.runtime.describe import kernel_reports, print_for_debugging

            with suppress(OSError):  # An interrupted search's results then reach the next compile.
                self._path.unlink()
            pipeline = Pipeline(self._graph, self._sizes, self._backend, self._allows_checks)
            is_extra = extra_search is not None
            budget = self._budget if extra_search is None else extra_search
            if builds_ahead and not budget:
                pipeline.start_building_ahead()
            limits = partial(cached_limits, self._backend)
            tuned = autotune(pipeline, budget, self._memory_limit, progress, limits, is_extra)
            progress.start_building(len(tuned.best.runs))
            choices = tuned.best.choices._replace(rehearse=tuned.searched_seconds > 0)
            work = pipeline.compile(choices)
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
                tuned_sizes=list(self._sizes.values()),
                searched_seconds=tuned.searched_seconds,
                records_imported=self._imported,
            )
            plan = _from_json(write_cached_json(self._path, plan))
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
