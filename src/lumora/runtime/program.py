"""A graph made runnable, by a back end or by the reference interpreter."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf
from threading import Lock
from typing import Any, TypeAlias

import numpy as np

from lumora.compiler.backend import Backend, machine_key, open_backend
from lumora.compiler.ir.plan import Plan
from lumora.compiler.planning.tasks import arguments, loop_lengths
from lumora.errors import BoundsError
from lumora.graph import dtypes
from lumora.graph.index import Sizes, concrete
from lumora.graph.interpreter import interpret
from lumora.graph.node import AnyArray, Graph, Node, structure
from lumora.records.database import last_import
from lumora.runtime.devices import known_limits
from lumora.runtime.options import Options
from lumora.runtime.reports.report import KernelReport, Report
from lumora.storage import cache_entry, code_version, digest, read_cached_json, write_cached_json


class _Interpreted:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.lock = graph, Lock()

    def run(self, arrays: Sequence[AnyArray], sizes: Sizes, spans: Any = None) -> list[AnyArray]:
        graph, count = self.graph, len(self.graph.outputs)
        roots = graph.outputs + tuple(new for _, new in graph.updates)
        with self.lock:
            given = dict(zip(graph.inputs, map(np.asarray, arrays), strict=True))
            results: list[Any] = [np.array(x, order="C") for x in interpret(roots, given, sizes)]
            for (state, _), new in zip(graph.updates, results[count:], strict=True):
                state.attr.array[...] = new
        return results[:count]

    def tune(self, seconds: float, sizes: Sizes) -> None:
        """The interpreter has no choices to make."""

    def report(self) -> Report:
        return Report("reference", self.graph)


def _suffices(built: dict[str, Any], seconds: float | None) -> bool:
    """Whether a cached plan has had its search, and has seen every record that was imported."""
    wanted = built["default_search"] if seconds is None else seconds
    return built["searched"] >= wanted and built["imports"] == last_import()


class _Built:
    def __init__(self, graph: Graph, sizes: Sizes, backend: Backend, options: Options) -> None:
        self.limit, seconds = options.memory or inf, options.seconds
        self.graph, self.backend, self.lengths = graph, backend, tuple(loop_lengths(graph))
        version = code_version("graph", "compiler", "runtime")
        key = digest(structure(graph, sizes), machine_key(backend), version, self.limit)
        self.path = cache_entry("plans", key, ".json")
        built = read_cached_json(self.path)
        if built is None or not _suffices(built, seconds):
            built = self._compile(sizes, seconds, more=False)
        self._load(built)

    def _compile(self, sizes: Sizes, seconds: float | None, more: bool) -> Any:
        from lumora.compiler.pipeline import compile_graph  # A warm start needs none of it.

        with suppress(OSError):  # If the search is interrupted, the next plan takes what it found.
            self.path.unlink()
        stamp = {"imports": last_import(), "sizes": [*sizes.values()]}
        built = stamp | compile_graph(self.graph, sizes, self.backend, seconds, more, self.limit)
        return write_cached_json(self.path, built)

    def _arguments(self, built: dict[str, Any]) -> dict[Node, Any]:
        """The inputs, states and weights in the order of the plan's slots, with their layouts."""
        traced = arguments(self.graph)
        return {traced[i]: panel and tuple(panel) for i, panel in built["arguments"]}

    def _load(self, built: dict[str, Any]) -> None:
        graph, backend, self.built = self.graph, self.backend, built
        self.plan, binaries = Plan.from_json(built["plan"]), backend.build(built["sources"])
        panels = self._arguments(built)
        weights = backend.weights({x: panel for x, panel in panels.items() if x.op == "weight"})
        self.states = {x: x.attr.on(backend.name, backend.hold) for x in graph.leaves("state")}
        arena = backend.empty((self.plan.arena_bytes,), dtypes.uint8)
        memory = [arena, *[None] * len(graph.outputs), *map({**weights, **self.states}.get, panels)]
        scratch_bytes, rehearse = built["scratch_bytes"], built["searched"] > 0
        self.launch = backend.load(self.plan, binaries, scratch_bytes, memory, rehearse=rehearse)

    def run(self, arrays: Sequence[AnyArray], sizes: Sizes, spans: Any = None) -> list[AnyArray]:
        empty = self.backend.empty
        outputs = [empty(concrete(x.shape, sizes), x.dtype) for x in self.graph.outputs]
        for state, copy in self.states.items():
            state.attr._move(copy)
        numbers = [*sizes.values(), *concrete(self.lengths, sizes)]
        if not self.launch([*outputs, *arrays], numbers, spans):
            nodes = self.graph.nodes(deep=True)
            indexing = dict.fromkeys(x.line for x in nodes if x.op in ("gather", "scatter"))
            lines = ", ".join(list(indexing)[:8])
            raise BoundsError(f"an index is outside its axis (at one of: {lines})")
        return outputs

    def tune(self, seconds: float, sizes: Sizes) -> None:
        self._load(self._compile(sizes, seconds, more=True))

    def report(self) -> Report:
        nodes, backend, built = self.graph.nodes(deep=True), self.backend, self.built
        kernels = []
        for fields in built["kernels"]:
            lines = list(dict.fromkeys(nodes[i].line for i in fields["lines"]))
            kernels.append(KernelReport(**fields | {"lines": lines}))
        scratch_bytes = self.plan.arena_bytes + built["scratch_bytes"] * backend.target.workers
        figures = scratch_bytes, built["searched"], partial(known_limits, backend)
        return Report(backend.description, self.graph, kernels, *figures)


Program: TypeAlias = _Interpreted | _Built


def build_program(graph: Graph, sizes: Sizes, options: Options) -> Program:
    """A device with a `program` of its own takes the graph whole, as a mesh does."""
    if options.device == "reference":
        return _Interpreted(graph)
    backend = open_backend(options.device, options.threads and int(options.threads))
    if hasattr(backend, "program"):
        return backend.program(graph, sizes, options, build_program)
    return _Built(graph, sizes, backend, options)
