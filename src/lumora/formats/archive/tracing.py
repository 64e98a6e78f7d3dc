"""Tracing a function for export: one example call gives a graph for each bucket of its sizes."""

from collections.abc import Iterator, Mapping, Sequence
from inspect import BoundArguments, Parameter
from itertools import product
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from lumora.compiler.constants import fold_constants
from lumora.errors import BoundsError, LumoraError, ShapeError
from lumora.formats.archive import nesting
from lumora.formats.archive.interface import Port, ProgramInterface, Variant, output_ports
from lumora.formats.archive.validation import MAX_VARIANTS
from lumora.graph import dtypes, trees
from lumora.records import transfer
from lumora.records.store import program_key
from lumora.runtime.compiled import CompiledFunction, check_sizes, dispatcher_of
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.signature import ArrayType, CallArguments, Dim, StaticValue, bucket_of
from lumora.runtime.tracer import TracedCall


class Exportable(NamedTuple):
    """A compiled function with example arguments.

    `batch` names the `Dim` along which rows are independent. `inputs` and `outputs` name the flat
    arrays, in place of the names of the parameters and the keys; such inputs are also given flat.
    """

    compiled: Any
    args: Sequence[Any]
    batch: str | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    kwargs: Mapping[str, Any] | None = None
    search: float = 0  # Seconds to tune it for, over all its buckets, before it is written.
    # One graph defines an imported model for all sizes, so its buckets only change its speed.
    is_imported: bool = False
    seed: str | None = None  # The input that seeds its random numbers, which a call may leave out.


def without_buckets(program: Exportable, name: str | None = None) -> Exportable:
    """The same program, traced once for all sizes of the dimension `name`, or of every one."""
    dispatcher = dispatcher_of(program.compiled)
    compiled = CompiledFunction(dispatcher.tracer.without_buckets(name), dispatcher.options)
    return program._replace(compiled=compiled)


class _CallWithDims(CallArguments):
    """Its leaves have the `Dim` for each dynamic size, and so stand for a call of any size."""

    def __init__(self, arguments: Mapping[str, Any], marks: Mapping[str, Any]) -> None:
        self.dims: dict[str, Dim] = {}
        super().__init__(arguments, marks)

    def bind_size(self, dim: Dim, size: int) -> Any:
        super().bind_size(dim, size)
        return self.dims.setdefault(dim.name, dim)


class TracedProgram:
    """An `Exportable` with its `variants`: a graph for each combination of its `dims`' buckets."""

    def __init__(self, program: Exportable) -> None:
        self._program, self._dispatcher = program, dispatcher_of(program.compiled)
        self._tracer = self._dispatcher.tracer
        try:
            bound = self._tracer.signature.bind(*program.args, **(program.kwargs or {}))
        except TypeError as error:
            raise LumoraError(f"export needs an example of each argument: {error}") from error
        self._call = _CallWithDims(bound.arguments, self._tracer.marks)
        self.dims = self._call.dims
        self._example_sizes = _by_name(self._call.sizes)
        self._example = self._trace(self._example_sizes)
        buckets = [_sizes_to_try(dim, self._example_sizes[name]) for name, dim in self.dims.items()]
        if (count := prod(map(len, buckets))) > MAX_VARIANTS:
            raise LumoraError(
                f"the buckets of {', '.join(self.dims)} need {count} graphs, and a file holds "
                f"{MAX_VARIANTS}: give some of them fewer, as in Dim(name, max, buckets=())"
            )
        self.variants = [x for x in map(self._variant, product(*buckets)) if x is not None]

    def interface(self) -> ProgramInterface:
        """The ports are named after the parameters and keys, unless the `Exportable` has names."""
        parameters, inputs = self._parameters()
        names = iter(self._program.outputs or ())
        results = nesting.describe(self._example.results, "", lambda x: next(names, x or "output"))
        try:
            nesting.port_names(parameters.values())
            outputs = output_ports(results, self.variants)
        except ValueError as error:
            raise LumoraError(f"a file cannot hold this function: {error}") from error
        batch = self._program.batch
        batch = batch.name if isinstance(batch, Dim) else batch
        seed = self._program.seed
        return ProgramInterface(inputs, outputs, self.dims, batch, parameters, results, seed)

    def collect_records(self) -> set[str]:
        """Run the `Exportable`'s search, and return the keys of the variants' tuning records.

        Records only match the sizes that were timed, so those become each variant's sample.
        """
        keys: set[str] = set()
        options, seconds = self._dispatcher.options, self._program.search / len(self.variants)
        memory_limit = options.memory or inf
        for i, (graph, sample) in enumerate(self.variants):
            bound = self._arguments(_by_name(sample))
            if seconds:
                self._program.compiled.tune(seconds, *bound.args, **bound.kwargs)
            if options.device == "reference":
                continue
            if graph.data_sizes:
                staged: Any = self._dispatcher.prepare(bound.args, bound.kwargs)[0].program
                keys |= {key for x in staged.programs for key in x.cached.record_keys}
            elif _was_tuned(key := program_key(fold_constants(graph), sample, memory_limit)):
                program: Any = self._dispatcher.prepare(bound.args, bound.kwargs)[0].program
                keys |= {key, *program.cached.record_keys}
                timed = dict(zip(sample, program.cached.tuned_sizes, strict=True))
                self.variants[i] = Variant(graph, timed)
        return keys

    def _variant(self, buckets: tuple[tuple[int, ...], ...]) -> Variant | None:
        """None if the function takes no size in these buckets, as when a window does not fit."""
        attempts = dict.fromkeys(zip(*buckets, strict=True)) if buckets else [()]
        for attempt in attempts:
            sizes = dict(zip(self.dims, attempt, strict=True))
            try:
                traced = self._example if sizes == self._example_sizes else self._trace(sizes)
            except (ShapeError, BoundsError):
                continue
            if traced.results != self._example.results:
                raise LumoraError("the function's results nest differently for different sizes")
            return Variant(traced.graph, traced.sizes)
        return None

    @with_less_garbage_collection
    def _trace(self, sizes: dict[str, int]) -> TracedCall:
        call = CallArguments(self._arguments(sizes).arguments, self._tracer.marks)
        traced = self._tracer.trace(call)
        check_sizes(traced.graph, call.sizes)
        return traced

    def _arguments(self, sizes: dict[str, int]) -> BoundArguments:
        """The example with these dynamic sizes. Its arrays are zeros that take no memory."""

        def resolve(x: Any) -> Any:
            return sizes[x.name] if isinstance(x, Dim) else x

        def value(leaf: ArrayType | StaticValue) -> Any:
            if isinstance(leaf, StaticValue):
                return resolve(leaf.value)
            shape = [resolve(size) for size in leaf.shape]
            return 0.0 if leaf.weak else np.broadcast_to(np.zeros((), leaf.dtype), shape)

        return self._tracer.unflatten(self._call, map(value, self._call.leaves))

    def _parameters(self) -> tuple[dict[str, Any], dict[str, Port]]:
        """Each parameter's nest, and the ports in them."""
        leaves, names = iter(self._call.leaves), iter(self._program.inputs or ())
        inputs: dict[str, Port] = {}

        def describe_leaf(path: str) -> Any:
            leaf = next(leaves)
            if isinstance(leaf, ArrayType):
                port = Port(leaf.dtype, tuple(getattr(size, "name", size) for size in leaf.shape))
            elif isinstance(leaf.value, Dim):
                port = Port(dtypes.int64, (), leaf.value.name)
            else:
                return {"fixed": repr(leaf.value)}
            name = next(names, path)
            inputs[name] = port
            return name

        nests = {name: nesting.describe(x, name, describe_leaf) for name, x in self._structures()}
        return nests if self._program.inputs is None else {name: name for name in inputs}, inputs

    def _structures(self) -> Iterator[tuple[str, trees.Structure]]:
        """Each parameter's structure. Each of `*args` and `**kwargs` is a parameter of its own."""
        for name, structure in self._call.nesting.items():
            kind = self._tracer.signature.parameters[name].kind
            if structure and kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                for key, part in zip(*structure[1:], strict=True):
                    yield key if isinstance(key, str) else f"{name}_{key}", part
            else:
                yield name, structure


def _by_name(sizes: Mapping[Any, int]) -> dict[str, int]:
    return {var.name: size for var, size in sizes.items()}


def _was_tuned(key: str) -> bool:
    return any(record["spent"] for record in transfer.select("winners", {key}))


def _sizes_to_try(dim: Dim, example: int) -> list[tuple[int, int, int]]:
    """For each bucket, the size nearest the example's and then both ends, in case that fails."""
    found, low = [], 1
    while low <= dim.max:
        high = bucket_of(dim, low).high
        found.append((min(max(example, low), high), high, low))
        low = high + 1
    return found
