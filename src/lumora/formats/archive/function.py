"""A function that was loaded from a file: its graphs are compiled as calls need them."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.formats.archive import nesting
from lumora.graph import recording
from lumora.graph.device_array import to_memory
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Index, Var
from lumora.graph.node import Graph
from lumora.graph.rewriting import rebuild
from lumora.graph.tensor import METHODS, Tensor
from lumora.runtime.compiled import CompiledFunction, Traced, check_sizes
from lumora.runtime.options import Options
from lumora.runtime.program import build_program
from lumora.runtime.signature import ArrayType, CallArguments, Dim


class Port(NamedTuple):
    """An input or an output. An axis is a number, a dimension's name, or None if it follows others.

    With `size`, it is an integer that gives the value of that dimension.
    """

    dtype: DType
    shape: tuple[int | str | None, ...]
    size: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Variant(NamedTuple):
    """The graph for one bucket of each dimension, and sizes within those to tune it at."""

    graph: Graph
    sample: dict[Var, int]


class Interface(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dims: dict[str, Dim]
    batch: str | None
    parameters: dict[str, Any]  # How each nests.
    results: Any


def batch_refusal(
    name: str, inputs: Mapping[str, Port], outputs: Mapping[str, Port], variants: Sequence[Variant]
) -> str | None:
    """Why rows along the dimension `name` cannot share a call, or None if they provably can."""
    # Only an export or a service needs the proof, so other programs start without it.
    from lumora.formats.archive.batching import RowsMeetError, check_batch

    try:
        check_batch(name, inputs, outputs, variants)
    except RowsMeetError as error:
        return f"rows cannot be batched along {name!r}: {error}"
    return None


class _Flat(CompiledFunction):
    """Takes its graphs as they are, where `CompiledFunction` would trace."""

    def __init__(self, interface: Interface, variants: Sequence[Variant], options: Options) -> None:
        self._variants = {frozenset(x.sample): x for x in variants}
        self._ports, dims = [*interface.inputs.values()], interface.dims
        marks = [
            dims[x.size] if x.size else {i: dims[n] for i, n in enumerate(x.shape) if n in dims}
            for x in self._ports
        ]
        super().__init__(lambda *inputs: self._inline(inputs), options, {"inputs": marks})

    def _trace(self, bound: inspect.BoundArguments, nesting: Any, call: CallArguments) -> Traced:
        if (variant := self._variants.get(frozenset(call.sizes))) is None:
            raise ShapeError(f"the function could not be traced for the sizes {call.sizes}")
        graph, sizes = variant.graph, {var: variant.sample[var] for var in call.sizes}
        _check_types(graph, [kind[:2] for kind in call.kinds if isinstance(kind, ArrayType)])
        check_sizes(graph, call)
        results = tuple, tuple(range(len(graph.outputs))), (None,) * len(graph.outputs)
        return Traced(graph, results, build_program(graph, sizes, self._options))

    def _inline(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """Within another trace, whose shapes must be those of one of the graphs."""
        pairs = list(zip(self._ports, inputs, strict=True))
        nodes = [METHODS["asarray"](x).node for port, x in pairs if not port.size]
        sizes: dict[Any, Index] = {port.size: x for port, x in pairs if port.size}
        for port, node in zip((port for port in self._ports if not port.size), nodes, strict=True):
            sizes |= dict(zip(port.shape, node.shape, strict=False))
        fitting = (
            x
            for x in self._variants.values()
            if all(sizes.get(v.name) == v.index for v in x.sample)
        )
        if (variant := next(fitting, None)) is None:
            raise ShapeError(
                "a loaded function inside another needs the Dims that are in its .dims"
            )
        graph, trace = variant.graph, recording.current.get()
        assert trace is not None
        _check_types(graph, [(x.dtype, x.shape) for x in nodes])
        given = dict(zip(graph.inputs, nodes, strict=True)) | trace.updates
        results = rebuild([*graph.outputs, *(new for _, new in graph.updates)], given)
        trace.conditions.update(graph.conditions)
        trace.updates.update(zip(dict(graph.updates), results[len(graph.outputs) :], strict=True))
        return tuple(map(Tensor, results[: len(graph.outputs)]))


def _check_types(graph: Graph, given: list[Any]) -> None:
    if given != (wanted := [(x.dtype, x.shape) for x in graph.inputs]):
        raise ShapeError(f"the function takes {wanted}, not {given}")


class Function:
    """Call it as the function that was exported, or `run` it on arrays by name."""

    def __init__(self, interface: Interface, variants: Sequence[Variant], options: Options) -> None:
        self.inputs, self.outputs, self.dims = interface[:3]
        self.compiled = _Flat(interface, variants, options)
        self.is_stateful = any(x.graph.updates for x in variants)
        self._interface, self._variants = interface, variants

    @property
    def batch(self) -> str | None:
        """The dimension that the export declared as the batch, if its rows are independent."""
        return None if self.batch_refusal else self._interface.batch

    @cached_property
    def batch_refusal(self) -> str | None:
        """Why the batch that the file declares is none. It is worked out when first asked for."""
        if (name := self._interface.batch) is None:
            return None
        return batch_refusal(name, self.inputs, self.outputs, self._variants)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = dict(zip(self.outputs, self.compiled(*self._flat(args, kwargs)), strict=True))
        return nesting.put_together(self._interface.results, results)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """One call, from an array for each of `inputs` to an array for each of `outputs`."""
        results = self.compiled(*self.check(inputs).values())
        return dict(zip(self.outputs, map(np.asarray, results), strict=True))

    def check(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs in order, if they have the right names, types and shapes."""
        if inputs.keys() != self.inputs.keys():
            unknown, missing = (
                inputs.keys() - self.inputs.keys(),
                self.inputs.keys() - inputs.keys(),
            )
            problem = "there is no input {!r}" if unknown else "the input {!r} is missing"
            raise LumoraError(f"{problem.format(min(unknown or missing))}: {self._usage()}")
        return {name: self._take(name, port, inputs[name]) for name, port in self.inputs.items()}

    def samples(self) -> list[list[Any]]:
        """Arguments for `compiled`: zeros of a typical size, for each of the graphs."""
        found = []
        for variant in self._variants:
            sizes: dict[Any, int] = {var.name: n for var, n in variant.sample.items()}
            found.append([_zeros(port, sizes) for port in self.inputs.values()])
        return found

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, or with none for every size, without running."""
        for flat in self._calls(args, kwargs):
            self.compiled.prepare(*flat)

    def tune(self, seconds: float, /, *args: Any, **kwargs: Any) -> None:
        """Search for that much longer: for arguments like these, or with none for every size."""
        calls = self._calls(args, kwargs)
        for flat in calls:
            self.compiled.tune(seconds / len(calls), *flat)

    def report(self, /, *args: Any, **kwargs: Any) -> Any:
        """What was built for arguments like these, or with none for the largest sizes."""
        return self.compiled.report(*self._calls(args, kwargs)[-1])

    def timeline(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.compiled.timeline(*self._calls(args, kwargs)[-1])

    def _calls(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[list[Any]]:
        return [self._flat(args, kwargs)] if args or kwargs else self.samples()

    def _flat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        parameters, found = self._interface.parameters, dict[str, Any]()
        if len(args) > len(parameters):
            raise LumoraError(f"{len(args)} arguments are too many: {self._usage()}")
        given = dict(zip(parameters, args, strict=False))
        for name in kwargs:
            if name in given or name not in parameters:
                problem = "is given twice" if name in given else "was not exported"
                raise LumoraError(f"the argument {name!r} {problem}: {self._usage()}")
        for name, value in {**given, **kwargs}.items():
            nesting.take_apart(parameters[name], value, name, found)
        return [*self.check(found).values()]

    def _usage(self) -> str:
        listed = ", ".join(f"{name} ({port})" for name, port in self.inputs.items())
        return f"the function takes {listed or 'no inputs'}"

    def _take(self, name: str, port: Port, value: Any) -> Any:
        if port.size:
            value = value[()] if isinstance(value, np.ndarray) else value
            if recording.current.get() is None and not isinstance(value, numbers.Integral):
                raise DTypeError(f"the input {name!r} must be one integer")
            return value
        if not hasattr(value, "__dlpack__") and not isinstance(value, np.generic):
            value = _from_python(name, port, value)
        x = value if isinstance(value, Tensor) else to_memory(value)
        pairs = zip(port.shape, x.shape, strict=False)
        fits = x.ndim == len(port.shape) and all(isinstance(a, str) or a == b for a, b in pairs)
        if x.dtype != port.dtype or not fits:
            error = DTypeError if fits else ShapeError
            raise error(f"the input {name!r} must be {port}, not {x.dtype}{list(x.shape)}")
        # Bytes from outside may be any number, where kernels count on 0 or 1.
        return x.view(np.uint8) != 0 if isinstance(x, np.ndarray) and x.dtype == bool else x


def _zeros(port: Port, sizes: Mapping[Any, int]) -> Any:
    if port.size:
        return sizes[port.size]
    return np.zeros([sizes.get(n, n) for n in port.shape], port.dtype)


def _from_python(name: str, port: Port, value: Any) -> Array:
    """Numbers and lists take the port's type, unless that would cut off a fraction."""
    kinds = {"b": "b", "i": "biu", "u": "biu"}.get(port.dtype.kind, "biuf")
    try:
        if np.array(value).dtype.kind in kinds:
            return np.array(value, port.dtype)
    except (ValueError, OverflowError):
        pass
    raise DTypeError(f"the input {name!r} must be {port}, not this {type(value).__name__}")
