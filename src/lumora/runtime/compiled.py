"""`compile`: build one program for each signature that a function is called with, and run it."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lumora.compiler.backend import Span
from lumora.errors import ShapeError
from lumora.graph import depends_on_data, recording, trees
from lumora.graph.index import Sizes, concrete
from lumora.graph.node import AnyArray, Graph
from lumora.graph.tensor import from_result
from lumora.runtime.call_key import ShapePattern, add_to_key, without_sizes
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.options import Options
from lumora.runtime.program import (
    CompiledProgram,
    Program,
    RawCall,
    Run,
    SizedProgram,
    at_sizes,
    build_program,
)
from lumora.runtime.reports.report import Report
from lumora.runtime.signature import CallArguments
from lumora.runtime.staged import StagedProgram
from lumora.runtime.tracer import FunctionTracer

# Each value of a dynamic size adds an entry to the cache of calls, so that cache needs a limit.
MAX_REMEMBERED_CALLS = 4096


class Specialisation(NamedTuple):
    """A function as it was compiled for one signature."""

    graph: Graph
    results: trees.Structure
    program: Program


Prepared = tuple[Run, trees.Structure]  # A program at one call's sizes, and how its results nest.


class Dispatcher:
    """Finds the program for a call, and compiles it if the call's signature is new."""

    def __init__(self, tracer: FunctionTracer, options: Options) -> None:
        self.tracer, self.options, self.lock = tracer, options, threading.Lock()
        self._compiled: dict[Any, Specialisation] = {}
        self._remembered: dict[tuple[Any, ...], Prepared] = {}
        self._patterns: dict[tuple[Any, ...], list[tuple[ShapePattern, Specialisation]]] = {}

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the function. Arguments like those of an earlier call are not checked again."""
        parts: list[Any] = []
        arrays: list[AnyArray] = []
        add_to_key(args, parts, arrays)
        if kwargs:
            names = self.tracer.in_parameter_order(kwargs)
            add_to_key([kwargs[name] for name in names], parts, arrays)
            parts.append(tuple(names))
        key = tuple(parts)
        try:
            known = self._remembered.get(key) or self._at_new_sizes(key, arrays)
        except TypeError:  # An argument is not hashable. `prepare` says which.
            known = None
        if known is None:
            found, call = self.prepare(args, kwargs)
            known = at_sizes(found.program, call.sizes), found.results
            # A NumPy integer that is marked as a size is an array to the key, which omits its
            # value. Such a call cannot be cached.
            if len(arrays) == len(call.arrays):
                self._remember(key, known)
                if call.sizes and (pattern := ShapePattern.of(call)):
                    self._patterns.setdefault(without_sizes(key), []).append((pattern, found))
            arrays = call.arrays
        run, results = known
        return trees.unflatten(results, map(from_result, run(arrays)))

    def _at_new_sizes(self, key: tuple[Any, ...], arrays: list[AnyArray]) -> Prepared | None:
        """For a call that differs from an earlier one only in sizes within the same buckets."""
        for pattern, found in self._patterns.get(without_sizes(key), ()):
            if (sizes := pattern.match(arrays)) is not None:
                check_sizes(found.graph, sizes)
                return self._remember(key, (at_sizes(found.program, sizes), found.results))
        return None

    def _remember(self, key: tuple[Any, ...], known: Prepared) -> Prepared:
        if len(self._remembered) >= MAX_REMEMBERED_CALLS:
            self._remembered.clear()
        self._remembered[key] = known
        return known

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Specialisation, CallArguments]:
        arguments = self.tracer.signature.bind(*args, **kwargs).arguments
        call = CallArguments(arguments, self.tracer.marks)
        signature = tuple(call.nesting.items()), tuple(call.leaves)
        if (found := self._compiled.get(signature)) is None:
            with self.lock:
                if (found := self._compiled.get(signature)) is None:
                    found = self._compiled[signature] = self._compile(call)
                    # Tracing may change an argument, as when it fills a cached property.
                    self._compiled.setdefault((signature[0], call.leaves_now()), found)
        check_sizes(found.graph, call.sizes)
        return found, call

    @with_less_garbage_collection
    def _compile(self, call: CallArguments) -> Specialisation:
        graph, results, sizes = self.tracer.trace(call, getattr(self.options.device, "keeps", None))
        check_sizes(graph, call.sizes)
        if graph.data_sizes:
            return Specialisation(graph, results, StagedProgram(graph, self.options))
        return Specialisation(graph, results, build_program(graph, sizes, self.options))

    def compile_all(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Specialisation, CallArguments]:
        """`prepare`, and with sizes that depend on data, the programs that this data needs."""
        found, call = self.prepare(args, kwargs)
        if isinstance(found.program, StagedProgram):
            found.program.prepare(call.arrays, call.sizes)
        return found, call


class CompiledFunction:
    """A function that runs as compiled code. See `compile`."""

    def __init__(self, tracer: FunctionTracer, options: Options) -> None:
        functools.update_wrapper(self, tracer.function, updated=())
        self._dispatcher = Dispatcher(tracer, options)
        self._prepare = self._dispatcher.compile_all

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recording.current.get() is not None:  # It becomes part of the function being traced.
            return self._dispatcher.tracer.function(*args, **kwargs)
        return self._dispatcher.call(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Lets `compile` decorate a method."""
        return self if instance is None else functools.partial(self, instance)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, without running."""
        self._prepare(args, kwargs)

    def raw_call(self, *args: Any, **kwargs: Any) -> RawCall | None:
        """For importers: the program for arguments like these, as a function of raw addresses.

        Only programs for the CPU that have no state offer one.
        """
        found, call = self._dispatcher.prepare(args, kwargs)
        if not isinstance(found.program, CompiledProgram):
            return None
        return SizedProgram(found.program, call.sizes).raw_call()

    @with_less_garbage_collection
    def tune(self, seconds: float, /, *args: Any, **kwargs: Any) -> None:
        """Autotune for `seconds` more, continuing from earlier searches, and keep the result."""
        found, call = self._prepare(args, kwargs)
        checked_seconds = Options(self._dispatcher.options.device, seconds).seconds
        with self._dispatcher.lock:
            found.program.tune(checked_seconds or 0, call.sizes)

    def timeline(self, *args: Any, **kwargs: Any) -> list[Span]:
        """Make one call, and return what each worker did when.

        A span's `kernel` counts the report's kernels, each as many times as it has `phases`.
        """
        found, call = self._prepare(args, kwargs)
        spans: list[Span] = []
        found.program.run(call.arrays, call.sizes, spans)
        return spans

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What was built for arguments like these: its kernels, rules and memory."""
        return self._prepare(args, kwargs)[0].program.report()


def dispatcher_of(compiled: CompiledFunction) -> Dispatcher:
    """How the rest of the core, such as `export`, reaches a function's tracer and programs."""
    return compiled._dispatcher


def check_sizes(graph: Graph, sizes: Sizes) -> None:
    """Check what tracing assumed of the dynamic sizes, such as that a slice is within bounds."""
    for margin, message in graph.conditions:
        if not depends_on_data(margin) and concrete((margin,), sizes)[0] < 0:
            raise ShapeError(f"with sizes {sizes}: {message}")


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

    `search` is the time to spend on autotuning, in seconds. `dynamic` maps a parameter, by name
    or position, to `{axis: Dim}` for an array, or to a `Dim` for an integer used as a size.
    `memory` limits the bytes of intermediate results, some of which may then be rematerialised.
    """
    options = Options(device, search, threads, memory)

    def decorate(function: Callable[..., Any]) -> CompiledFunction:
        return CompiledFunction(FunctionTracer(function, dynamic), options)

    return decorate if function is None else decorate(function)
