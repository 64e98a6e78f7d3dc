"""A graph made runnable, by a device or by the reference interpreter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any, Protocol

import numpy as np

from lumora.compiler.backend import Backend, Span, open_backend
from lumora.compiler.executable import loop_lengths
from lumora.errors import BoundsError
from lumora.graph.index import Sizes, concrete
from lumora.graph.interpreter import interpret
from lumora.graph.node import AnyArray, Graph
from lumora.runtime.devices import cached_limits
from lumora.runtime.options import Options
from lumora.runtime.plan_cache import plan_for
from lumora.runtime.reports.kernel_report import KernelReport
from lumora.runtime.reports.report import Report

MAX_LINES_IN_ERROR = 8


class Program(Protocol):
    """One graph, ready to run on one device."""

    def run(
        self, arrays: Sequence[AnyArray], sizes: Sizes, spans: list[Span] | None = None
    ) -> list[AnyArray]:
        """Gives the outputs and updates the states. It adds the workers' timelines to `spans`."""

    def tune(self, seconds: float, sizes: Sizes) -> None: ...

    def report(self) -> Report: ...


def build_program(graph: Graph, sizes: Sizes, options: Options) -> Program:
    """A device with a `program` of its own, such as XLA or a mesh, takes the graph whole."""
    if options.device == "reference":
        return InterpretedProgram(graph)
    backend = open_backend(options.device, options.threads and int(options.threads))
    if hasattr(backend, "program"):
        return backend.program(graph, sizes, options, build_program)
    return CompiledProgram(graph, sizes, backend, options)


class CompiledProgram:
    def __init__(self, graph: Graph, sizes: Sizes, backend: Backend, options: Options) -> None:
        self.graph, self.backend, self.options = graph, backend, options
        self.loop_lengths = tuple(loop_lengths(graph))
        self._load(sizes)

    def _load(self, sizes: Sizes, extra_search: float | None = None) -> None:
        graph, backend = self.graph, self.backend
        self.cached, launch = plan_for(graph, sizes, backend, self.options, extra_search)
        assert launch
        self.launch, self.states = launch, graph.leaves("state")

    def run(self, arrays: Sequence[AnyArray], sizes: Sizes, spans: Any = None) -> list[AnyArray]:
        empty = self.backend.empty
        outputs = [empty(concrete(x.shape, sizes), x.dtype) for x in self.graph.outputs]
        for state in self.states:  # Another program or the host may have changed it since.
            state.attr.on(self.backend.name, self.backend.hold)
        numbers = [*sizes.values(), *concrete(self.loop_lengths, sizes)]
        if not self.launch([*outputs, *arrays], numbers, spans):
            nodes = self.graph.nodes(deep=True)
            indexing = dict.fromkeys(x.line for x in nodes if x.op in ("gather", "scatter"))
            lines = ", ".join(list(indexing)[:MAX_LINES_IN_ERROR])
            raise BoundsError(f"an index is outside its axis (at one of: {lines})")
        return outputs

    def tune(self, seconds: float, sizes: Sizes) -> None:
        self._load(sizes, extra_search=seconds)

    def report(self) -> Report:
        backend, executable = self.backend, self.cached.executable
        nodes = self.graph.nodes(deep=True)
        kernels = []
        for fields in self.cached.kernel_reports:
            lines = list(dict.fromkeys(nodes[i].line for i in fields["lines"]))
            kernels.append(replace(KernelReport(**fields), lines=lines))
        scratch = executable.plan.arena_bytes + executable.scratch_bytes * backend.target.workers
        searched, limits = self.cached.searched_seconds, partial(cached_limits, backend)
        return Report(backend.description, self.graph, kernels, scratch, searched, limits)


class InterpretedProgram:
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
