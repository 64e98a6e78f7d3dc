"""A graph made runnable, by a back end or by the reference interpreter."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Lock
from typing import Any, Protocol

import numpy as np

from lumora import _store
from lumora.cache import folder
from lumora.errors import BoundsError
from lumora.graph import dtypes
from lumora.graph.dtypes import Array
from lumora.graph.index import Var, concrete
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, structure
from lumora.plan.backend import Backend, allocate, machine_key, open_backend
from lumora.plan.plan import Plan
from lumora.plan.tasks import arguments, loop_lengths
from lumora.runtime.devices import known_limits
from lumora.runtime.options import Options
from lumora.runtime.report import KernelReport, Report
from lumora.runtime.weights import packed

Sizes = Mapping[Var, int]


class Program(Protocol):
    def run(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]: ...

    def tune(self, seconds: float, sizes: Sizes) -> None: ...

    def report(self) -> Report: ...


def build_program(graph: Graph, sizes: Sizes, options: Options) -> Program:
    if options.device == "reference":
        return _Interpreted(graph)
    backend = open_backend(options.device, options.threads and int(options.threads))
    return _Built(graph, sizes, backend, options.seconds)


class _Interpreted:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.lock = graph, Lock()

    def run(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        graph, count = self.graph, len(self.graph.outputs)
        roots = graph.outputs + tuple(new for _, new in graph.updates)
        with self.lock:
            results = interpret(roots, dict(zip(graph.inputs, arrays, strict=True)), sizes)
            results = [np.array(x, order="C") for x in results]
            for (state, _), new in zip(graph.updates, results[count:], strict=True):
                state.attr.array[...] = new
        return results[:count]

    def tune(self, seconds: float, sizes: Sizes) -> None:
        """The interpreter has no choices to make."""

    def report(self) -> Report:
        return Report("reference", graph=self.graph.__str__)


class _Built:
    def __init__(self, graph: Graph, sizes: Sizes, backend: Backend, seconds: float | None) -> None:
        self.graph, self.backend, self.lengths = graph, backend, tuple(loop_lengths(graph))
        version = _store.code_version("graph", "plan", "search", "runtime")
        key = _store.digest(structure(graph, sizes), machine_key(backend), version)
        self.path = folder() / "plans" / f"{key}.json"
        with suppress(OSError, ValueError):  # Missing or cut short.
            self.built: dict[str, Any] = json.loads(self.path.read_bytes())
        wanted = getattr(self, "built", {}).get("default_search") if seconds is None else seconds
        if not hasattr(self, "built") or self.built["searched"] < wanted:
            self._compile(sizes, seconds, more=False)
        self._load()

    def _compile(self, sizes: Sizes, seconds: float | None, more: bool) -> None:
        from lumora.runtime.pipeline import compile_graph  # A warm start needs none of it.

        text = json.dumps(compile_graph(self.graph, sizes, self.backend, seconds, more))
        with _store.writing(self.path) as new:
            new.write_text(text, encoding="utf-8")
        self.built = json.loads(text)

    def _load(self) -> None:
        graph, built = self.graph, self.built
        self.plan = Plan.from_json(built["plan"])
        with ThreadPoolExecutor(self.backend.target.workers) as pool:
            binaries = list(pool.map(self.backend.build, built["sources"]))
        memory: list[Array | None] = [allocate((self.plan.arena_bytes,), dtypes.uint8)]
        memory += [None] * len(graph.outputs)
        for node, panel in zip(arguments(graph), built["panels"], strict=True):
            held = None if node.op == "input" else node.attr.array
            memory.append(packed(held, panel and tuple(panel)) if node.op == "weight" else held)
        self.launch = self.backend.load(self.plan, binaries, built["scratch_bytes"], memory)

    def run(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        outputs = [np.empty(concrete(x.shape, sizes), x.dtype) for x in self.graph.outputs]
        inputs = [x if x.flags.c_contiguous else np.ascontiguousarray(x) for x in arrays]
        if not self.launch(outputs + inputs, [*sizes.values(), *concrete(self.lengths, sizes)]):
            indexing = (
                node for node in self.graph.nodes(deep=True) if node.op in ("gather", "scatter")
            )
            lines = ", ".join(list(dict.fromkeys(node.line for node in indexing))[:8])
            raise BoundsError(f"an index is outside its axis (at one of: {lines})")
        return outputs

    def tune(self, seconds: float, sizes: Sizes) -> None:
        self._compile(sizes, seconds, more=True)
        self._load()

    def report(self) -> Report:
        nodes, backend = self.graph.nodes(deep=True), self.backend
        kernels = [
            KernelReport(
                **kernel | {"lines": list(dict.fromkeys(nodes[i].line for i in kernel["lines"]))}
            )
            for kernel in self.built["kernels"]
        ]
        scratch_bytes = self.plan.arena_bytes + self.built["scratch_bytes"] * backend.target.workers
        searched, graph = self.built["searched"], self.graph.__str__
        return Report(
            backend.description,
            kernels,
            scratch_bytes,
            searched,
            graph,
            lambda: known_limits(backend),
        )
