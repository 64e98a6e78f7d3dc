"""Traces a parsed graph, by calling each node's translator on the values of its inputs."""

import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import helper

import lumora as lm
from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.graph import SourceLine
from lumora.onnx import budget, values
from lumora.onnx.dtypes import SCHEMA_TYPE_NAMES, DType, UnsupportedError
from lumora.onnx.folding import NeedsValuesError
from lumora.onnx.parsing import ModelParser, ParsedGraph, ParsedNode
from lumora.onnx.refusals import REWRITE
from lumora.onnx.values import Value

NamedValues = Mapping[str, Value]


def without_source_line(error: LumoraError) -> str:
    """The message without its closing `(file.py:12)`, which would point into this package."""
    return re.sub(r" \([^()]*\.py:\d+\)$", "", str(error))


@dataclass(frozen=True)
class GraphClosure:
    """A graph as a function of its inputs, together with the `outer` values that it may read.

    Translators get their subgraphs in this form. `on_node` gets each node's results and label.
    In a function's body, nodes that have no name are reported under the label of the `caller`.
    """

    graph: ParsedGraph
    parser: ModelParser
    outer: NamedValues
    on_node: Callable[[list[Value], str], None] | None = None
    caller: str = ""

    @property
    def captured(self) -> list[Value]:
        """The values that the graph reads from outside."""
        return [self.outer.get(name) for name in sorted(self.graph.captured)]

    def pruned(self, needed: set[str]) -> "GraphClosure":
        """The same function, computing only the values of these names."""
        return replace(self, graph=self.graph.pruned(needed))

    def __call__(self, *inputs: Value) -> list[Value]:
        graph = self.graph
        if len(inputs) > len(graph.inputs):
            raise ShapeError(f"a body with {len(graph.inputs)} inputs is given {len(inputs)}")
        budget.current().spend(nodes=len(graph.nodes))
        # The empty name stands for an input that is left out.
        local: dict[str, Value] = dict.fromkeys(["", *graph.inputs]) | graph.constants
        local.update(zip(graph.inputs, inputs, strict=False))
        scope = ChainMap(local, self.outer)  # type: ignore[arg-type]
        for node in graph.nodes:
            results = self._trace_with_labelled_errors(node, scope)
            if self.on_node:
                self.on_node(results, node.label)
            for position, name in enumerate(node.proto.output):
                if name and position >= len(results):
                    problem = f"output {position} is not supported"
                    raise UnsupportedError(f"{node.label}: {problem}: {REWRITE}")
                if name:
                    local[name] = results[position]
        return [scope[name] for name in graph.outputs]

    def _trace_with_labelled_errors(self, node: ParsedNode, scope: NamedValues) -> list[Value]:
        """Traces a node, and adds its label to any error."""
        inputs = [scope[name] for name in node.proto.input]
        line = node.label if node.proto.name else self.caller or node.label
        try:
            with SourceLine(line):
                return self._trace(node, inputs, scope, line)
        except NeedsValuesError as need:
            need.operator = node.label
            raise
        except LumoraError as error:
            message = without_source_line(error).removesuffix(f" ({line})")
            raise type(error)(f"{node.label}: {message}") from error
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            shapes = [getattr(x, "shape", None) for x in inputs]
            problem = f"its attributes do not fit inputs of shapes {shapes} ({error})"
            raise ShapeError(f"{node.label}: {problem}") from error

    def _trace(
        self, node: ParsedNode, inputs: list[Value], scope: NamedValues, line: str
    ) -> list[Value]:
        dtypes = _bind_type_variables(node.schema, inputs) if node.schema else {}
        implementation = node.implementation
        if implementation is None:
            implementation = self.parser.expand_for_types(node, [_type_proto(x) for x in inputs])
        if isinstance(implementation, ParsedGraph):
            return GraphClosure(implementation, self.parser, scope, caller=line)(*inputs)
        bodies = {name: GraphClosure(x, self.parser, scope) for name, x in node.subgraphs.items()}
        returned = implementation(inputs, node.attributes | bodies)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        if bodies:  # Their nodes have already been typed and folded.
            return results
        for i, result in enumerate(results):
            dtype = dtypes.get(_formal_at(node.schema.outputs, i).type_str)
            if dtype is not None and isinstance(result, lm.Tensor):
                results[i] = values.with_dtype(result, dtype)
        if all(map(values.is_constant, inputs)):
            return [values.try_fold(result) for result in results]
        return results


def _formal_at(formals: Sequence[Any], position: int) -> Any:
    """The schema's parameter for an input or output. The last one may be variadic."""
    return formals[min(position, len(formals) - 1)]


def _bind_type_variables(schema: Any, inputs: Sequence[Value]) -> dict[str, DType]:
    """Checks the inputs' types, and gives the dtype of each type variable. ONNX never promotes."""
    bound: dict[str, DType] = {}
    formals = schema.inputs
    for i, value in enumerate(inputs):
        formal = _formal_at(formals, i)
        if not formal.is_homogeneous or (value is None and formal.option == formal.option.Optional):
            continue
        if value is None or isinstance(value, list):
            prefix, kind = ("optional(", "empty") if value is None else ("seq(", "a sequence")
            if not any(prefix in name for name in formal.types):
                raise DTypeError(f"its input {formal.name} cannot be {kind}")
            continue
        type_name = SCHEMA_TYPE_NAMES[value.dtype]
        if formal.types.isdisjoint((type_name, f"optional({type_name})")):
            raise DTypeError(f"its input {formal.name} cannot be {value.dtype} in this opset")
        if (first := bound.setdefault(formal.type_str, value.dtype)) != value.dtype:
            raise DTypeError(f"needs inputs of one type, not {first} and {value.dtype}")
    return bound


def _type_proto(value: Value) -> onnx.TypeProto:
    """The ONNX type of a value. Symbolic sizes become unknown ones."""
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_proto(value[0] if value else None))
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
