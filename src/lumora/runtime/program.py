"""A graph made runnable, by a device or by the reference interpreter."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from threading import Lock
from typing import Any, NamedTuple, Protocol

import numpy as np

from lumora.compiler.backend import Backend, Span, open_backend
from lumora.compiler.constants import fold_constants
from lumora.compiler.executable import loop_lengths
from lumora.graph.dtypes import DType
from lumora.graph.index import Sizes, concrete
from lumora.graph.index_errors import bounds_error
from lumora.graph.interpreter import interpret
from lumora.graph.node import AnyArray, Graph
from lumora.runtime.devices import cached_limits
from lumora.runtime.options import Options
from lumora.runtime.plan_cache import plan_for
from lumora.runtime.reports.kernel_report import KernelReport
from lumora.runtime.reports.report import Report

Run = Callable[[Sequence[AnyArray]], list[AnyArray]]  # A program at fixed sizes: inputs to outputs.


class Program(Protocol):
    """One graph, ready to run on one device."""

    def run(
        self, arrays: Sequence[AnyArray], sizes: Sizes, spans: list[Span] | None = None
    ) -> list[AnyArray]:
        """Gives the outputs and updates the states. It adds the workers' timelines to `spans`."""

    def tune(self, seconds: float, sizes: Sizes) -> None: ...

    def report(self) -> Report: ...


def build_program(graph: Graph, sizes: Sizes, options: Options) -> Program:
    """A device with a `program` method, such as XLA or a mesh, compiles the whole graph itself."""
    if options.device == "reference":
        return InterpretedProgram(graph)
    backend = open_backend(options.device, options.threads and int(options.threads))
    if hasattr(backend, "program"):
        return backend.program(graph, sizes, options, build_program)
    return CompiledProgram(graph, sizes, backend, options)


class Capabilities(NamedTuple):
    has_own_memory: bool = False  # Results stay on the device, so reading one is a transfer.
    tensor_core_types: frozenset[DType] = frozenset()  # Both operands must be of one type.


def capabilities(device: Any = "cpu") -> Capabilities:
    """What a library needs to know to suit its programs to a device, or to a mesh of them."""
    name = getattr(device, "device", device)
    if name == "reference":
        return Capabilities()
    backend = open_backend(Options(name).device, None)
    # A device that takes whole graphs, or a plug-in, may have neither attribute.
    instructions = getattr(getattr(backend, "gpu", None), "mmas", ())
    types = frozenset(dtype for mma in instructions for dtype in mma.operands)
    return Capabilities(getattr(backend, "has_own_memory", False), types)


_LATEST_COPY = operator.attrgetter("attr.latest")


class CompiledProgram:
    """A graph's plan, loaded on a back end.

    A law's cheaper algorithm may check the range of its inputs: see `compiler/laws/rewrite.py`.
    A call that fails a check changes nothing, and is retried with a program that has no checks.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        backend: Backend,
        options: Options,
        allows_checks: bool = True,
    ) -> None:
        self.traced, self.backend, self.options = graph, backend, options
        self._allows_checks, self._lock = allows_checks, Lock()
        self._load(sizes)
        # A launcher may offer memory that is cheaper for results than `backend.empty` is.
        memory = getattr(self.launch, "result_memory", None)
        self.result_memory = memory and [memory() for _ in graph.outputs]

    def _load(self, sizes: Sizes, extra_search: float | None = None) -> None:
        # Loading reads the weights' current values, so constants are folded again.
        graph, backend = fold_constants(self.traced), self.backend
        self.cached, self.graph, self._laws, launch = plan_for(
            graph, sizes, backend, self.options, extra_search, allows_checks=self._allows_checks
        )
        assert launch
        self.launch, self.states = launch, graph.leaves("state")
        self._device_states: list[Any] | None = None  # Each state's copy on the device.
        self._folded, self.loop_lengths = graph, tuple(loop_lengths(self.graph))
        self._rules = _rule_finder(graph, sizes, backend, self.cached.fusion)
        self._unchecked: CompiledProgram | None = None

    def fetch_states(self) -> None:
        """Another program or the host may have changed a state since the last call."""
        latest = map(_LATEST_COPY, self.states)
        if self._device_states is None or not all(map(operator.is_, latest, self._device_states)):
            name, hold = self.backend.name, self.backend.hold
            self._device_states = [x.attr.on(name, hold) for x in self.states]

    def unchecked(self, sizes: Sizes) -> "CompiledProgram":
        """The fallback without checks. It is compiled when a check first fails, if one does."""
        with self._lock:
            if self._unchecked is None:
                options = replace(self.options, search=0)
                self._unchecked = CompiledProgram(self._folded, sizes, self.backend, options, False)
            return self._unchecked

    def run(self, arrays: Sequence[AnyArray], sizes: Sizes, spans: Any = None) -> list[AnyArray]:
        return SizedProgram(self, sizes).run(arrays, spans)

    def tune(self, seconds: float, sizes: Sizes) -> None:
        self._load(sizes, extra_search=seconds)

    def report(self) -> Report:
        backend, executable = self.backend, self.cached.executable
        nodes = self.graph.nodes(deep=True)
        kernels = []
        for fields in self.cached.kernel_reports:
            lines = list(dict.fromkeys(nodes[i].line for i in fields["lines"]))
            find_rules = partial(self._rules, *fields["find_rules"])
            kernels.append(replace(KernelReport(**fields), lines=lines, find_rules=find_rules))
        scratch = executable.plan.arena_bytes + executable.scratch_bytes * backend.target.workers
        searched, limits = self.cached.searched_seconds, partial(cached_limits, backend)
        graph, laws = self._folded, self._laws
        return Report(backend.description, graph, kernels, scratch, searched, limits, laws)


def _rule_finder(*plan: Any) -> Callable[[str, str], list[str]]:
    """A `RuleFinder` that is made on first use, since a warm start imports no pass."""

    @cache
    def finder() -> Any:
        from lumora.runtime.describe import RuleFinder

        return RuleFinder(*plan)

    return lambda region_key, form: finder().rules(region_key, form)


class RawCall(NamedTuple):
    """A program for a caller that has its own kind of array.

    `launch` takes the address of each output and then of each input, all flat and row-major, and
    cannot check their sizes. It returns 0 on success. Otherwise the caller makes an ordinary call,
    which raises the error, and asks for a new `RawCall`.

    `allocators` has a function for each output that is large enough for Lumora to reuse its memory.
    """

    launch: Callable[..., int]
    allocators: list[Callable[[], AnyArray] | None]


class SizedProgram:
    """A compiled program at fixed dynamic sizes, with its output shapes computed in advance."""

    def __init__(self, program: CompiledProgram, sizes: Sizes) -> None:
        self._program, self._sizes = program, sizes
        self._launch_sizes = [*sizes.values(), *concrete(program.loop_lengths, sizes)]
        self._types = types = [(concrete(x.shape, sizes), x.dtype) for x in program.graph.outputs]
        self._allocators: list[Callable[[], AnyArray]]
        if program.result_memory is None:
            self._allocators = [partial(program.backend.empty, *x) for x in types]
        else:
            pairs = zip(program.result_memory, types, strict=True)
            self._allocators = [memory.allocator(*x) for memory, x in pairs]

    def run(self, arrays: Sequence[AnyArray], spans: Any = None) -> list[AnyArray]:
        program = self._program
        outputs = [*map(operator.call, self._allocators)]
        program.fetch_states()
        if program.launch([*outputs, *arrays], self._launch_sizes, spans):
            return outputs
        if program.graph.checks:
            return program.unchecked(self._sizes).run(arrays, self._sizes)
        raise bounds_error(program.graph, self._sizes)

    def raw_call(self) -> RawCall | None:
        """None unless the launcher can take addresses and the program has no state."""
        program = self._program
        bind = getattr(program.launch, "bind", None)
        if bind is None or program.result_memory is None or program.states:
            return None
        outputs = zip(program.result_memory, self._types, self._allocators, strict=True)
        allocators = [
            allocate if memory.recycles(prod(shape) * dtype.itemsize) else None
            for memory, (shape, dtype), allocate in outputs
        ]
        return RawCall(bind(self._launch_sizes, takes_addresses=True), allocators)


def at_sizes(program: Program, sizes: Sizes) -> Run:
    """`program.run` as a function of the arrays alone, for calling many times."""
    if isinstance(program, CompiledProgram):
        return SizedProgram(program, sizes).run
    return lambda arrays: program.run(arrays, sizes)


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
