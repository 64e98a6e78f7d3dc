"""A function that was loaded from a file. Its graphs are compiled as calls need them."""

import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.formats.archive import nesting
from lumora.formats.archive.interface import Port, ProgramInterface, Variant
from lumora.formats.seeds import call_seed
from lumora.graph import recording, trees
from lumora.graph.device_array import to_memory
from lumora.graph.dtypes import Array
from lumora.graph.node import Graph
from lumora.graph.rewriting import rebuild
from lumora.graph.tensor import METHODS, Tensor
from lumora.runtime.compiled import CompiledFunction
from lumora.runtime.options import Options
from lumora.runtime.signature import ArrayType, CallArguments
from lumora.runtime.tracer import FunctionTracer, TracedCall


class LoadedFunction:
    """Call it like the function that was exported, or `run` it on arrays by name.

    `compiled` is the same function with one flat argument for each of `inputs`.
    """

    def __init__(
        self, interface: ProgramInterface, variants: Sequence[Variant], options: Options
    ) -> None:
        self.inputs, self.outputs, self.dims = interface.inputs, interface.outputs, interface.dims
        self.compiled = CompiledFunction(_StoredGraphs(interface, variants), options)
        self.seed = interface.seed  # The optional input that seeds a random function.
        self.is_stateful = any(x.graph.updates for x in variants)
        self._interface, self._variants = interface, variants

    @property
    def batch(self) -> str | None:
        """The dimension that the export declared as the batch, if its rows are independent."""
        return None if self.batch_refusal else self._interface.batch

    @cached_property
    def batch_refusal(self) -> str | None:
        """Why the rows of the file's batch are not provably independent, or None."""
        from lumora.formats.archive import batching  # Most programs start without the proof.

        return batching.batch_refusal(self._interface, self._variants)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = dict(zip(self.outputs, self.compiled(*self._flatten(args, kwargs)), strict=True))
        return nesting.unflatten(self._interface.results, results)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """One call, from an array for each of `inputs` to an array for each of `outputs`."""
        results = self.compiled(*self.check(inputs).values())
        return dict(zip(self.outputs, map(np.asarray, results), strict=True))

    def check(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs in order, if they have the right names, types and shapes."""
        if self.seed is not None:
            inputs = {**inputs, self.seed: call_seed(inputs.get(self.seed))}
        if unknown := inputs.keys() - self.inputs.keys():
            raise self._usage_error(f"there is no input {min(unknown)!r}")
        if missing := self.inputs.keys() - inputs.keys():
            raise self._usage_error(f"the input {min(missing)!r} is missing")
        return {name: _checked(name, port, inputs[name]) for name, port in self.inputs.items()}

    def samples(self) -> list[list[Any]]:
        """Arguments for `compiled`: zeros of a typical size, for each of the graphs."""
        return [[_zeros(port, x) for port in self.inputs.values()] for x in self._variants]

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, or with none for every size, without running."""
        for flat in self._calls(args, kwargs):
            self.compiled.prepare(*flat)

    def tune(self, seconds: float, /, *args: Any, **kwargs: Any) -> None:
        """Autotune for `seconds` more: for arguments like these, or with none for every size."""
        calls = self._calls(args, kwargs)
        for flat in calls:
            self.compiled.tune(seconds / len(calls), *flat)

    def report(self, /, *args: Any, **kwargs: Any) -> Any:
        """What was built for arguments like these, or with none for the largest sizes."""
        return self.compiled.report(*self._calls(args, kwargs)[-1])

    def timeline(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one call, as for `report`, and return what each worker did when."""
        return self.compiled.timeline(*self._calls(args, kwargs)[-1])

    def _calls(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[list[Any]]:
        return [self._flatten(args, kwargs)] if args or kwargs else self.samples()

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments for `compiled`, from those of the original function."""
        parameters = self._interface.parameters
        if self.seed is not None and len(args) < len(parameters):
            kwargs = {self.seed: None, **kwargs}
        return list(self.check(nesting.bind(parameters, args, kwargs)).values())

    def _usage_error(self, problem: str) -> LumoraError:
        listed = ", ".join(f"{name} ({port})" for name, port in self.inputs.items())
        return LumoraError(f"{problem}: the function takes {listed or 'no inputs'}")


class _StoredGraphs(FunctionTracer):
    """Stands in for tracing: it looks up the file's graph for the buckets of a call."""

    def __init__(self, interface: ProgramInterface, variants: Sequence[Variant]) -> None:
        self._variants = {frozenset(x.sample): x for x in variants}
        self._ports, dims = list(interface.inputs.values()), interface.dims
        marks = [
            dims[x.size] if x.size else {i: dims[n] for i, n in enumerate(x.shape) if n in dims}
            for x in self._ports
        ]
        super().__init__(self._inline, {"inputs": marks})

    def trace(self, call: CallArguments, keeps: Any = None) -> TracedCall:
        if (variant := self._variants.get(frozenset(call.sizes))) is None:
            raise ShapeError(f"the function could not be traced for the sizes {call.sizes}")
        graph = variant.graph
        _check_types(graph, [leaf for leaf in call.leaves if isinstance(leaf, ArrayType)])
        _, flat_tuple = trees.flatten(tuple(range(len(graph.outputs))))
        return TracedCall(graph, flat_tuple, {var: variant.sample[var] for var in call.sizes})

    def _inline(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Copy a graph into the trace in progress, whose sizes must be of that graph's buckets."""
        nodes, sizes = [], dict[Any, Any]()
        for port, value in zip(self._ports, inputs, strict=True):
            if port.size:
                sizes[port.size] = value
            else:
                nodes.append(METHODS["asarray"](value).node)
                sizes.update(zip(port.shape, nodes[-1].shape, strict=False))
        for buckets in self._variants:
            if all(sizes.get(var.name) == var.index for var in buckets):
                break
        else:
            raise ShapeError("a loaded function inside another needs the Dims of its .dims")
        graph, trace = self._variants[buckets].graph, recording.current.get()
        assert trace is not None
        _check_types(graph, nodes)
        if graph.data_sizes:
            problem = "a loaded function whose sizes depend on data cannot be inside another"
            raise ShapeError(f"{problem}: call it on its own")
        replaced = dict(zip(graph.inputs, nodes, strict=True)) | trace.updates
        updates, count = dict(graph.updates), len(graph.outputs)
        results = rebuild([*graph.outputs, *updates.values()], replaced)
        trace.conditions.update(graph.conditions)
        trace.updates.update(zip(updates, results[count:], strict=True))
        return tuple(map(Tensor, results[:count]))


def _check_types(graph: Graph, arrays: Sequence[Any]) -> None:
    wanted, given = ([(x.dtype, x.shape) for x in listed] for listed in (graph.inputs, arrays))
    if given != wanted:
        raise ShapeError(f"the function takes {wanted}, not {given}")


def _checked(name: str, port: Port, value: Any) -> Any:
    """`value` as the argument for `port`, or an error that names the input."""
    if port.size:
        value = value[()] if isinstance(value, np.ndarray) else value
        if recording.current.get() is None and not isinstance(value, numbers.Integral):
            raise DTypeError(f"the input {name!r} must be one integer")
        return value
    if not hasattr(value, "__dlpack__") and not isinstance(value, np.generic):
        value = _from_python(name, port, value)
    x = value if isinstance(value, Tensor) else to_memory(value)
    pairs = zip(port.shape, x.shape, strict=False)
    shape_fits = x.ndim == len(port.shape) and all(isinstance(a, str) or a == b for a, b in pairs)
    if x.dtype != port.dtype or not shape_fits:
        error = DTypeError if shape_fits else ShapeError
        raise error(f"the input {name!r} must be {port}, not {x.dtype}{list(x.shape)}")
    # A caller's boolean may be any byte, but kernels assume 0 or 1.
    return x.view(np.uint8) != 0 if isinstance(x, np.ndarray) and x.dtype == bool else x


def _from_python(name: str, port: Port, value: Any) -> Array:
    """Numbers and lists take the port's type, unless that would cut off a fraction."""
    allowed_kinds = {"b": "b", "i": "biu", "u": "biu"}.get(port.dtype.kind, "biuf")
    with suppress(ValueError, OverflowError):
        if np.array(value).dtype.kind in allowed_kinds:
            return np.array(value, port.dtype)
    raise DTypeError(f"the input {name!r} must be {port}, not this {type(value).__name__}")


def _zeros(port: Port, variant: Variant) -> Any:
    sizes: dict[Any, int] = {var.name: size for var, size in variant.sample.items()}
    if port.size:
        return sizes[port.size]
    return np.zeros([sizes.get(n, n) for n in port.shape], port.dtype)
