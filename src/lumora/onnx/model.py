"""`load`, and the `Model` that it returns: an ONNX model as a compiled function.

A model keeps as many sizes symbolic as it can. If tracing fails with all of them symbolic, it tries
with fewer, and compiles one program for each value of the others.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, count
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import lumora as lm
from lumora.errors import BoundsError, DataSizeError, LumoraError, ShapeError
from lumora.formats import call_seed
from lumora.graph import values_read_as_sizes
from lumora.onnx.budget import TooLargeError
from lumora.onnx.dtypes import NARROW_DTYPES, UnsupportedError
from lumora.onnx.files import read_model
from lumora.onnx.inputs import CallKey, bind_arguments, call_key
from lumora.onnx.main_graph import (
    ConstantInput,
    MainGraph,
    SpecialisationError,
    small_inputs_behind,
)
from lumora.onnx.trace_state import TraceState
from lumora.onnx.tracing import without_source_line

SizeValues = tuple[tuple[str, int], ...]  # The name and the value of each bounded size in a call.
SizeNames = frozenset[str]
# Before making every size static, try making up to this many static. Each try costs a trace.
_MAX_STATIC_SIZES = 2
_MAX_CHECKED_CALLS = 4096  # Each value of a dynamic size adds an entry, so the cache is capped.


class Outputs(tuple[Any, ...]):
    """A model's results: a tuple that can also be indexed by name, or made a `dict`."""

    _names: Sequence[str]

    def __new__(cls, results: Iterable[Any] = (), names: Sequence[str] = ()) -> Outputs:
        outputs = super().__new__(cls, results)
        outputs._names = names
        return outputs

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"there is no output {key!r}: the model gives {self.keys()}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)

    def keys(self) -> list[str]:
        return list(self._names)

    def values(self) -> list[Any]:
        return list(self)

    def items(self) -> list[tuple[str, Any]]:
        return list(zip(self._names, self, strict=True))


class _SymbolicTraceError(Exception):
    """The trace failed, perhaps only because some sizes were symbolic."""


class Model:
    """A compiled function of a model's inputs, by position or by name. See `load`."""

    def __init__(self, graph: MainGraph, **options: Any) -> None:
        lm.compile(**options)  # This refuses a bad option now, rather than at the first call.
        self.inputs, self.output_names = graph.inputs, graph.output_names
        self._graph, self._options = graph, options
        self._compiled: dict[SizeNames, Any] = {}  # By the sizes that are symbolic in it.
        self._last_symbolic: dict[SizeValues, SizeNames] = {}
        self._untraceable: set[SizeNames] = set()
        self._constant_inputs: frozenset[str] = frozenset()
        self._size_inputs: frozenset[str] = frozenset()  # Small inputs that sizes depend on.
        self._calls = count()
        # By `call_key`: the function that served a call, and the position of each input's value.
        self._checked: dict[CallKey | None, tuple[Any, dict[str, int]]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Outputs:
        seed, args = self._take_seed(args, kwargs)
        key, values = call_key(args, kwargs)
        results = None
        try:
            if (checked := self._checked.get(key)) is not None:
                compiled, positions = checked
                try:
                    results = compiled({name: values[i] for name, i in positions.items()}, seed)
                except DataSizeError:
                    if not self._size_inputs:
                        raise
            if results is None:
                results = self._dispatch("__call__", args, kwargs, seed, key)
        except BoundsError as error:
            raise BoundsError(without_source_line(error)) from error
        return Outputs(map(_unwrap_narrow, results), self.output_names)

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for inputs like these, without running."""
        seed, args = self._take_seed(args, kwargs)
        self._dispatch("prepare", args, kwargs, seed)

    def report(self, /, *args: Any, **kwargs: Any) -> Any:
        """What was built for inputs like these: its kernels, rules and memory."""
        seed, args = self._take_seed(args, kwargs)
        return self._dispatch("report", args, kwargs, seed)

    def _take_seed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The call's seed, which is taken out of `kwargs`, and `args` without it."""
        if (name := self._graph.seed_name) is None:
            return None, args
        if len(args) == 1 and isinstance(args[0], Mapping):
            kwargs.update({**args[0], **kwargs})
            args = ()
        if (given := kwargs.pop(name, None)) is None and self._graph.has_own_seeds:
            given = next(self._calls)  # Every load of the model repeats the same sequence.
        return call_seed(given), args

    def _dispatch(
        self, method: str, args: Any, kwargs: Any, seed: Any, key: CallKey | None = None
    ) -> Any:
        """Calls `method`. If that fails, retries with the inputs that decide sizes as constants.

        Constants allow what a symbolic size does not: a -1 in a shape, or a 1 that broadcasts.
        """
        given = bind_arguments(self.inputs, args, kwargs)
        try:
            return self._call_best(method, given, seed, key)
        except (ShapeError, UnsupportedError) as error:
            if isinstance(error, TooLargeError) or self._size_inputs <= self._constant_inputs:
                raise
        before = self._constant_inputs, self._untraceable
        self._constant_inputs, self._untraceable = before[0] | self._size_inputs, set()
        try:
            results = self._call_best(method, given, seed, key)
        except LumoraError:
            self._constant_inputs, self._untraceable = before
            raise
        self._checked.clear()
        return results

    def _call_best(self, method: str, given: dict[str, Any], seed: Any, key: CallKey | None) -> Any:
        """Calls `method` of the compiled function that has the most symbolic sizes and works."""
        sizes = self._size_values(given)
        failed = []
        for symbolic in self._candidates(sizes):
            try:
                result = self._call_specialised(method, symbolic, given, seed)
            except _SymbolicTraceError:
                failed.append(symbolic)
            except ShapeError:  # These sizes may break an assumption of the symbolic program.
                if not symbolic:
                    raise
            else:
                # Only this success shows that the symbols, and not the inputs, were at fault.
                self._untraceable.update(failed)
                self._last_symbolic[sizes] = symbolic
                if key is not None:
                    self._remember(key, self._compiled[symbolic], given)
                return result

    def _remember(self, key: CallKey, compiled: Any, given: Mapping[str, Any]) -> None:
        """Lets calls with this key skip the checks, unless their arguments need converting."""
        if self._constant_inputs or any(self.inputs[x].dtype in NARROW_DTYPES for x in given):
            return
        keywords = key[0]
        names = [*list(self.inputs)[: len(given) - len(keywords)], *keywords]
        if len(self._checked) >= _MAX_CHECKED_CALLS:
            self._checked.clear()
        self._checked[key] = compiled, {name: names.index(name) for name in given}

    def _candidates(self, sizes: SizeValues) -> Iterator[SizeNames]:
        """The sets of sizes to try keeping symbolic, best first. The last one is empty."""
        if sizes in self._last_symbolic:
            yield self._last_symbolic[sizes]
        names = [name for name, size in sizes if size]  # A `Dim` cannot be zero.
        for static_count in range(min(len(names), _MAX_STATIC_SIZES + 1)):
            subsets = map(frozenset, combinations(names, len(names) - static_count))
            yield from (x for x in subsets if x not in self._untraceable)
        yield frozenset()

    def _call_specialised(
        self, method: str, symbolic: SizeNames, given: dict[str, Any], seed: Any
    ) -> Any:
        """Retries, with more inputs as constants, until the trace has all the values it needs."""
        if symbolic not in self._compiled:
            dims: dict[Any, lm.Dim] = {name: self._graph.dims[name] for name in symbolic}
            dynamic = {
                name: {axis: dims[n] for axis, n in enumerate(x.shape or ()) if n in dims}
                for name, x in self.inputs.items()
            }
            trace = partial(self._trace, symbolic)
            self._compiled[symbolic] = lm.compile(trace, dynamic=[dynamic], **self._options)
        while True:
            constants = {x: _as_constant(given[x]) for x in self._constant_inputs if x in given}
            try:
                return getattr(self._compiled[symbolic], method)(given | constants, seed)
            except SpecialisationError as request:
                self._constant_inputs |= request.names

    def _trace(self, symbolic: SizeNames, given: dict[str, Any], seed: Any) -> Any:
        try:
            return self._graph.trace(given, TraceState(seed))
        except LumoraError as error:
            if symbolic and not isinstance(error, TooLargeError):
                raise _SymbolicTraceError from error
            raise
        finally:
            self._size_inputs |= small_inputs_behind(values_read_as_sizes(), given)

    def _size_values(self, given: Mapping[str, Any]) -> SizeValues:
        """Reads the bounded sizes from a call's arguments, and checks them."""
        dims, sizes = self._graph.dims, dict[str, int]()
        for name, value in given.items():
            labels: Sequence[Any] = self.inputs[name].shape or []
            for label, size in zip(labels, getattr(value, "shape", []), strict=False):
                if label not in dims:
                    continue
                if sizes.setdefault(label, size) != size:
                    raise ShapeError(f"the size {label!r} is both {sizes[label]} and {size}")
                if size > (bound := dims[label].max):
                    raise ShapeError(f"the size {label!r} is {size}, over its bound of {bound}")
        return tuple(sizes.items())


def _as_constant(value: Any) -> Any:
    if isinstance(value, list):
        return [ConstantInput(item) for item in value]
    return None if value is None else ConstantInput(value)


def _unwrap_narrow(result: Any) -> Any:
    """Turns `{dtype: bits}`, as the trace returns a narrow type, into a NumPy array of the type."""
    if isinstance(result, dict):
        ((dtype, bits),) = result.items()
        return np.asarray(bits).view(dtype)
    return result


def load(
    path: str | os.PathLike[str] | onnx.ModelProto,
    *,
    dims: Mapping[str, int | lm.Dim] | None = None,
    device: str = "cpu",
    search: float | None = None,
    threads: int | None = None,
) -> Model:
    """An ONNX model, from its file or from memory, as a compiled function.

    `dims` bounds symbolic sizes by name, so that a new value needs no new program. The other
    settings are those of `lm.compile`.
    """
    if isinstance(path, onnx.ModelProto):
        graph = MainGraph(path, None, dims or {})
    elif isinstance(path, str | os.PathLike):
        file = Path(path).expanduser()
        graph = MainGraph(read_model(file), file.parent, dims or {})
    else:
        raise LumoraError(f"load: needs a path or an onnx.ModelProto, not {type(path).__name__}")
    return Model(graph, device=device, search=search, threads=threads)
