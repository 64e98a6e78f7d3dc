"""`compile`: trace a function once for each kind of arguments, and run what the device builds."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lumora.compiler.backend import Span
from lumora.errors import LumoraError, ShapeError
from lumora.graph import primitives, recording, trees
from lumora.graph.index import concrete
from lumora.graph.node import Graph
from lumora.graph.rewriting import inline_calls
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import record
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.options import Options
from lumora.runtime.program import Program, build_program
from lumora.runtime.reports.report import Report
from lumora.runtime.signature import ArrayType, CallArguments


class Traced(NamedTuple):
    graph: Graph
    results: trees.Structure
    program: Program


class CompiledFunction:
    """A function that runs as compiled code. See `compile`."""

    def __init__(self, function: Callable[..., Any], options: Options, dynamic: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._signature = inspect.signature(function)
        self._marks = _marks_by_name(dynamic, list(self._signature.parameters))
        self._traces: dict[Any, Traced] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recording.current.get() is not None:
            return self._function(*args, **kwargs)
        traced, call = self._prepare(args, kwargs)
        outputs = traced.program.run(call.arrays, call.sizes)
        return trees.unflatten(traced.results, [Tensor(primitives.weight(x)) for x in outputs])

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, without running."""
        self._prepare(args, kwargs)

    @with_less_garbage_collection
    def tune(self, seconds: float, /, *args: Any, **kwargs: Any) -> None:
        """Search for that much longer, going on from what is known, and keep the result."""
        traced, call = self._prepare(args, kwargs)
        with self._lock:
            traced.program.tune(Options(self._options.device, seconds).seconds or 0, call.sizes)

    def timeline(self, *args: Any, **kwargs: Any) -> list[Span]:
        """Make one call, and give what each worker did when. Kernels count `report`'s phases."""
        (traced, call), spans = self._prepare(args, kwargs), list[Span]()
        traced.program.run(call.arrays, call.sizes, spans)
        return spans

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What was built for arguments like these: its kernels, rules and memory."""
        return self._prepare(args, kwargs)[0].program.report()

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Traced, CallArguments]:
        bound, call = self._signature.bind(*args, **kwargs), CallArguments()
        given = bound.arguments.items()
        nesting = tuple((name, call.add(name, x, self._marks.get(name))) for name, x in given)
        key = (nesting, tuple(call.kinds))
        if (traced := self._traces.get(key)) is None:
            with self._lock:
                if (traced := self._traces.get(key)) is None:
                    traced = self._traces[key] = self._trace(bound, nesting, call)
        check_sizes(traced.graph, call)
        return traced, call

    @with_less_garbage_collection
    def _trace(self, bound: inspect.BoundArguments, nesting: Any, call: CallArguments) -> Traced:
        leaves = [
            Tensor(primitives.placeholder(kind.dtype, kind.shape), kind.weak)
            if isinstance(kind, ArrayType)
            else kind[1]
            for kind in call.kinds
        ]
        inputs, remaining = [x.node for x in leaves if isinstance(x, Tensor)], iter(leaves)
        bound.arguments = {name: trees.unflatten(part, remaining) for name, part in nesting}
        graph, results = record(lambda: self._function(*bound.args, **bound.kwargs), inputs)
        graph = inline_calls(graph, getattr(self._options.device, "keeps", None))
        escaped = len(graph.leaves("input")) > len(inputs)
        primitives.check(not escaped, "a tensor from another trace was used here: pass it in")
        check_sizes(graph, call)
        return Traced(graph, results, build_program(graph, call.sizes, self._options))


def check_sizes(graph: Graph, call: CallArguments) -> None:
    for margin, message in graph.conditions:
        if concrete((margin,), call.sizes)[0] < 0:
            raise ShapeError(f"with sizes {call.sizes}: {message}")


def _marks_by_name(dynamic: Any, names: list[str]) -> dict[str, Any]:
    marks = trees.children(dynamic)
    if marks is None or not set(marks) <= {*names, *range(len(names))}:
        raise LumoraError(f"dynamic: give marks by name or position, for the parameters {names}")
    return {names[key] if isinstance(key, int) else key: mark for key, mark in marks.items()}


def compile(
    function: Callable[..., Any] | None = None,
    *,
    device: Any = "cpu",
    search: float | None = None,
    threads: int | None = None,
    dynamic: Any = None,
    memory: int | None = None,
) -> Any:
    """Compile `function`, as a call or as a decorator.

    `search` is the time to spend on measuring candidates, in seconds. `dynamic` maps a parameter,
    by name or position, to `{axis: Dim}` for an array, or to a `Dim` for an integer used as a size.
    `memory` bounds the bytes that results take between kernels: some may be computed again.
    """
    options = Options(device, search, threads, memory)
    decorate = functools.partial(CompiledFunction, options=options, dynamic=dynamic)
    return decorate if function is None else decorate(function)
