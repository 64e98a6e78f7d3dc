"""A model's main graph as a function that `lm.compile` can trace.

Tracing sometimes needs an input's value, such as the `shape` of a `Reshape`. It then raises
`SpecialisationError`, and the caller may trace again with that input as a `ConstantInput`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import lumora as lm
from lumora.errors import LumoraError
from lumora.formats import seed_name
from lumora.graph import Node, low, walk
from lumora.onnx import budget, operators, values  # noqa: F401  (`operators` fills the table.)
from lumora.onnx.dtypes import NARROW_DTYPES, DType, UnsupportedError
from lumora.onnx.files import TensorReader
from lumora.onnx.folding import NeedsValuesError
from lumora.onnx.inputs import ModelInput
from lumora.onnx.parsing import ModelParser
from lumora.onnx.trace_state import TraceState, tracing
from lumora.onnx.tracing import GraphClosure

# A larger input is data rather than a parameter, so specialising it would recompile at every call.
MAX_SPECIALISED_ELEMENTS = 1024
_RANDOM_OPERATORS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
_RANDOM_OPERATORS |= {"RandomUniform", "RandomUniformLike"}


class SpecialisationError(Exception):
    """The trace must start again, with the inputs of these `names` as constants."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class ConstantInput:
    """Wraps an argument, so that `lm.compile` makes one program for each of its values."""

    def __init__(self, value: Any) -> None:
        self.array = np.array(lm.asarray(value))
        self._key = self.array.shape, self.array.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantInput) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class MainGraph:
    """A parsed model, with its `inputs`, its `output_names` and a `Dim` for each bounded size."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None, dims: Any) -> None:
        self._parser = ModelParser(model, TensorReader(folder))
        self._graph = self._parser.parse_main_graph(model)
        declared = [ModelInput.from_proto(x.name, x.type) for x in model.graph.input]
        declared = [replace(x, has_default=x.name in self._graph.constants) for x in declared]
        # As in other runtimes, inputs that have a default come last by position.
        self.inputs = {x.name: x for x in sorted(declared, key=lambda x: x.has_default)}
        self.output_names = tuple(self._graph.outputs)
        self.dims = _make_dims(dims, declared)
        random = [x for body in (model.graph, *model.functions) for x in _random_nodes(body.node)]
        # The name under which a call may give a seed, if the model draws random numbers.
        self.seed_name = seed_name(self.inputs) if random else None
        self.has_own_seeds = any(x.name == "seed" for node in random for x in node.attribute)

    def trace(
        self,
        given: Mapping[str, Any],
        state: TraceState,
        on_node: Callable[..., None] | None = None,
    ) -> Any:
        """The list of outputs for the inputs `given`. See `GraphClosure` for `on_node`."""
        known = {name: _from_argument(x, self.inputs[name].dtype) for name, x in given.items()}
        inputs = map((self._graph.constants | known).get, self._graph.inputs)
        try:
            with budget.new_budget(), tracing(state):
                results = GraphClosure(self._graph, self._parser, {}, on_node)(*inputs)
                return [_to_result(value) for value in results]
        except NeedsValuesError as need:
            raise SpecialisationError(_names_to_specialise(need, given)) from None


def small_inputs_behind(nodes: Sequence[Node], given: Mapping[str, Any]) -> set[str]:
    """The names of the inputs that `nodes` depend on, if all of them could be specialised."""
    with suppress(UnsupportedError):
        inputs = [x for x in walk(nodes) if x.op == "input"]
        return _names_to_specialise(NeedsValuesError(inputs), given)
    return set()


def _random_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        may_train = node.op_type == "Dropout" and any(node.input[2:])
        if may_train or node.op_type in _RANDOM_OPERATORS:
            yield node
        for attribute in node.attribute:
            yield from _random_nodes(attribute.g.node)


def _names_to_specialise(need: NeedsValuesError, given: Mapping[str, Any]) -> set[str]:
    """The names of the inputs that a needed value depends on."""
    names: dict[Any, str] = {}
    for name, value in given.items():
        names |= {x.node: name for x in values.tensors_in(value)}
    if not all(node in names for node in need.inputs):  # The model is called inside another trace.
        problem = "a shape or a loop depends on the values of an input that is itself computed"
        raise UnsupportedError(f"{need.operator}: {problem}: pass that input as a NumPy array")
    for node in need.inputs:
        if low(lm.Tensor(node).size) > MAX_SPECIALISED_ELEMENTS:
            problem = (
                f"an operator's parameter or a loop that depends on the data in {names[node]!r}"
            )
            advice = "compute it outside the model, and pass it as a small input"
            raise UnsupportedError(f"{need.operator}: {problem} is not supported: {advice}")
    return {names[node] for node in need.inputs}


def _from_argument(argument: Any, dtype: DType) -> values.Value:
    if isinstance(argument, list):
        return [_from_argument(item, dtype) for item in argument]
    if isinstance(argument, ConstantInput):
        return argument.array.view(dtype)
    return None if argument is None else values.with_dtype(argument, dtype)


def _to_result(value: values.Value) -> Any:
    """A narrow tensor becomes `{dtype: bits}`, since dictionary keys pass through `lm.compile`."""
    if isinstance(value, list):
        return [values.as_tensor(item) for item in value]
    if value is None:
        return None
    if value.dtype in NARROW_DTYPES:
        return {value.dtype: values.raw_bits(value)}
    return values.as_tensor(value)


def _make_dims(dims: Any, inputs: Sequence[ModelInput]) -> dict[str, lm.Dim]:
    """Checks the `dims` argument of `load`, and names each `Dim` as the model does."""
    if not isinstance(dims, Mapping):
        raise LumoraError(f"dims: give each size's upper bound, as {{name: 8}}, not {dims!r}")
    names = sorted({size for x in inputs for size in x.shape or () if isinstance(size, str)})
    for name in dims:
        if name not in names:
            known = ", ".join(map(repr, names)) or "none"
            raise LumoraError(f"dims: the inputs have no symbolic size {name!r}: they have {known}")
    return {
        name: lm.Dim(name, x.max, x.buckets) if isinstance(x, lm.Dim) else lm.Dim(name, x)
        for name, x in dims.items()
    }
