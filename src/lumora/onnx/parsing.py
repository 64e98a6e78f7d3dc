"""Parses a model into `ParsedGraph`s, which are ready to trace.

Parsing checks each node against its schema, finds its translator, expands function calls, decodes
attributes and sorts the nodes topologically. Everything unsupported is reported in one error.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
from onnx import AttributeProto, defs, helper

from lumora.errors import LumoraError
from lumora.onnx.dtypes import Array, UnsupportedError, dtype_from_code
from lumora.onnx.files import TensorReader
from lumora.onnx.node_count import NodeCounter, check_size
from lumora.onnx.ort_table import find_ort_operator
from lumora.onnx.refusals import REWRITE, Refusals
from lumora.onnx.table import OLDEST_OPSET, Translator, find_translator

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True)
class ParseContext:
    """Where a node is: its opsets, the enclosing function call's attributes, and how deep."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0


@dataclass(frozen=True, eq=False)
class ParsedNode:
    """One node. Its `implementation` is a translator, or the body of the function that it calls.

    It is None if the body depends on the inputs' types, which only tracing can tell.
    """

    proto: onnx.NodeProto
    context: ParseContext
    schema: Any = None
    implementation: Translator | ParsedGraph | None = None
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        op_type, name = self.proto.op_type, self.proto.name
        return f"{op_type} {name!r}" if name else op_type

    @cached_property
    def subgraphs(self) -> dict[str, ParsedGraph]:
        return {name: x for name, x in self.attributes.items() if isinstance(x, ParsedGraph)}

    @property
    def reads(self) -> set[str]:
        """The names of its inputs, and of the values that its subgraphs capture."""
        return set(self.proto.input).union(*(x.captured for x in self.subgraphs.values())) - {""}


@dataclass(frozen=True, eq=False)
class ParsedGraph:
    """A graph or a function's body. `captured` are the names that it reads from outside."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    nodes: list[ParsedNode]
    captured: set[str]

    @property
    def _callees(self) -> list[ParsedGraph]:
        return [x.implementation for x in self.nodes if isinstance(x.implementation, ParsedGraph)]

    @cached_property
    def size(self) -> int:
        """The node count with functions expanded. Subgraphs may never be traced, so they add 0."""
        return len(self.nodes) + sum(body.size for body in self._callees)

    @cached_property
    def has_subgraphs(self) -> bool:
        return any(x.subgraphs for x in self.nodes) or any(x.has_subgraphs for x in self._callees)

    def dependencies(self, name: str) -> set[str]:
        """The names that a value is computed from, including its own."""
        found = {name}
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.proto.output):
                found |= node.reads
        return found

    def pruned(self, needed: set[str]) -> ParsedGraph:
        """The graph with only the nodes that define these names. Other outputs become None."""
        nodes = [node for node in self.nodes if not needed.isdisjoint(node.proto.output)]
        outputs = [name if name in needed else "" for name in self.outputs]
        return replace(self, outputs=outputs, nodes=nodes)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def is_expandable(schema: Any) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    return schema.has_function or schema.has_context_dependent_function


class ModelParser:
    """Parses one model's main graph, and later the function bodies that depend on types."""

    def __init__(self, model: onnx.ModelProto, tensors: TensorReader) -> None:
        self._tensors, self._node_count = tensors, 0
        functions = map(copy.deepcopy, model.functions)
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._refusals = Refusals()

    def parse_main_graph(self, model: onnx.ModelProto) -> ParsedGraph:
        opsets, newest = opsets_of(model.opset_import), defs.onnx_opset_version()
        version = opsets.get("", newest)
        if version < OLDEST_OPSET:
            advice = f"convert the model to {OLDEST_OPSET} or later with onnx.version_converter"
            raise UnsupportedError(f"opset {version} is not supported: {advice}")
        if version > newest:
            advice = f"the installed onnx package knows opsets up to {newest}, so upgrade it"
            raise UnsupportedError(f"opset {version} is not supported: {advice}")
        if self._functions:  # This refuses recursion and runaway growth.
            NodeCounter(self._functions).count(model.graph.node, {}, ())
        graph = self._parse_graph(model.graph, ParseContext(opsets))
        self._refusals.raise_if_any()
        if graph.captured:
            raise _damaged(f"no node or input defines {min(graph.captured)!r}")
        return graph

    def expand_for_types(self, node: ParsedNode, types: Sequence[onnx.TypeProto]) -> ParsedGraph:
        """The body that ONNX defines for a node whose inputs have these types."""
        version = _body_version(node.schema.context_dependent_function_opset_versions, node)
        body = node.schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), [x.SerializeToString() for x in types]
        )
        if not body:
            raise UnsupportedError(
                f"ONNX defines no body for these attributes and types: {REWRITE}"
            )
        self._node_count = 0  # From here on, the trace's budget limits the total.
        graph = self._parse_call(onnx.FunctionProto.FromString(body), node)
        self._refusals.raise_if_any()
        return graph

    def _parse_graph(self, graph: onnx.GraphProto, context: ParseContext) -> ParsedGraph:
        constants = {x.name: self._tensors.dense(x) for x in graph.initializer}
        constants |= {x.values.name: self._tensors.sparse(x) for x in graph.sparse_initializer}
        inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
        return _sorted_graph(inputs, outputs, constants, self._parse_nodes(graph.node, context))

    def _parse_call(self, function: onnx.FunctionProto, call: ParsedNode) -> ParsedGraph:
        """The function's body, with the attributes of this call filled in."""
        defaults = _default_attributes(call.schema) if call.schema else function.attribute_proto
        attributes = {x.name: x for x in (*defaults, *call.proto.attribute)}
        opsets = {**call.context.opsets, **opsets_of(function.opset_import)}
        context = ParseContext(opsets, attributes, call.context.depth + 1)
        nodes = self._parse_nodes(function.node, context)
        # ONNX's own bodies do not compute the outputs that the call leaves unnamed.
        pairs = zip(function.output, call.proto.output, strict=False)
        outputs = [name if wanted else "" for name, wanted in pairs]
        body = _sorted_graph(list(function.input), outputs, {}, nodes)
        if body.captured:
            missing = min(body.captured)
            raise _damaged(f"the function {function.name!r} reads {missing!r} but never defines it")
        return body

    def _parse_nodes(self, nodes: Sequence[Any], context: ParseContext) -> list[ParsedNode]:
        self._node_count += len(nodes)
        check_size(context.depth, self._node_count)
        return [self._parse_node(_resolve_references(x, context), context) for x in nodes]

    def _parse_node(self, proto: onnx.NodeProto, context: ParseContext) -> ParsedNode:
        """An unsupported node is noted and returned incomplete, so that parsing can go on."""
        _check_names([proto.domain, proto.op_type, *proto.input, *proto.output])
        domain, node = _domain(proto.domain), ParsedNode(proto, context)
        name, opset = f"{domain}.{proto.op_type}".lstrip("."), context.opsets.get(domain, 0)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            declared = {*function.attribute, *(x.name for x in function.attribute_proto)}
            self._note_unknown_attributes(name, proto, declared)
            return replace(node, implementation=self._parse_call(function, node))
        translator = find_translator(name, opset)
        try:
            schema: Any = defs.get_schema(proto.op_type, opset, domain)
        except (defs.SchemaError, TypeError):  # The second is for an opset beyond 32 bits.
            if not (found := find_ort_operator(name)):
                self._refusals.add_operator(proto, name, opset)
                return node
            translator, schema = found
        return self._parse_operator(replace(node, schema=schema), name, translator)

    def _parse_operator(
        self, node: ParsedNode, name: str, translator: Translator | None
    ) -> ParsedNode:
        """An operator with no translator gets ONNX's own definition of it, if there is one."""
        proto, schema, context = node.proto, node.schema, node.context
        self._note_unknown_attributes(name, proto, schema.attributes)
        _check_against_schema(node)
        if translator is None and not is_expandable(schema):
            self._refusals.add_operator(proto, name)
        try:
            given = {x.name: self._decode(x, context) for x in proto.attribute}
        except UnsupportedError as error:
            self._refusals.add_feature(proto, f"{name} ({error})")
            return node
        if translator:
            for feature in translator.unsupported_features(given, proto.input):
                self._refusals.add_feature(proto, f"{name} with {feature}")
            defaults = {x.name: self._decode(x, context) for x in _default_attributes(schema)}
            defaults["outputs"] = len(proto.output)
            accepted = {key: x for key, x in defaults.items() if key in translator.parameters}
            return replace(node, implementation=translator, attributes=accepted | given)
        if schema.has_function:
            version = _body_version(schema.function_opset_versions, node)
            body = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
            return replace(node, implementation=self._parse_call(body, node))
        return node

    def _note_unknown_attributes(self, name: str, proto: Any, declared: Iterable[str]) -> None:
        for unknown in {x.name for x in proto.attribute}.difference(declared):
            self._refusals.add_feature(proto, f"{name} with the attribute {unknown}")

    def _decode(self, attribute: AttributeProto, context: ParseContext) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self._parse_graph(attribute.g, replace(context, depth=context.depth + 1))
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.INT if attribute.name in _DTYPE_ATTRIBUTES:
                is_unset = attribute.i == 0 and attribute.name != "to"  # A cast needs a type.
                return None if is_unset else dtype_from_code(attribute.i)
        return helper.get_attribute_value(attribute)


def _damaged(problem: str) -> LumoraError:
    return LumoraError(f"the model is damaged: {problem}")


def _body_version(versions: Sequence[int], node: ParsedNode) -> int:
    """The newest version of an operator's definition that the node's opset allows."""
    opset = node.context.opsets[_domain(node.proto.domain)]
    return max((version for version in versions if version <= opset), default=min(versions))


def _default_attributes(schema: defs.OpSchema) -> list[AttributeProto]:
    return [x.default_value for x in schema.attributes.values() if x.default_value.type]


def _resolve_references(node: onnx.NodeProto, context: ParseContext) -> onnx.NodeProto:
    """A copy of the node, where attributes that refer to the function call's have its values."""
    resolved = copy.deepcopy(node)  # A reference into the model would keep all its weights alive.
    if not any(x.ref_attr_name for x in node.attribute):
        return resolved
    del resolved.attribute[:]
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        source = context.attributes.get(reference) if reference else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _check_names(names: Iterable[object]) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    if not all(isinstance(name, str) for name in names):
        raise _damaged("it has a name that is not valid UTF-8")


def _check_against_schema(node: ParsedNode) -> None:
    proto, schema = node.proto, node.schema
    if not schema.min_input <= len(proto.input) <= schema.max_input:
        raise _damaged(f"{node.label} cannot take {len(proto.input)} inputs")
    if len(proto.output) > schema.max_output:
        raise _damaged(f"{node.label} cannot have {len(proto.output)} outputs")
    types = {x.name: x.type for x in proto.attribute}
    for name, formal in schema.attributes.items():
        if name in types and types[name] != int(formal.type):
            kind = formal.type.name.lower()
            raise _damaged(f"{node.label} needs {kind} for the attribute {name}")
        if name not in types and formal.required:
            raise _damaged(f"{node.label} needs the attribute {name}")


def _sorted_graph(
    inputs: list[str], outputs: list[str], constants: dict[str, Array], nodes: list[ParsedNode]
) -> ParsedGraph:
    """Sorts the nodes topologically, and checks that each name is defined only once."""
    _check_names([*inputs, *outputs])
    producers: dict[str, ParsedNode] = {}
    for node in nodes:
        for name in filter(None, node.proto.output):
            if name in producers or name in constants or name in inputs:
                raise _damaged(f"it defines {name!r} twice")
            producers[name] = node
    reads = {node: sorted(node.reads) for node in nodes}
    predecessors = {node: [producers[x] for x in reads[node] if x in producers] for node in nodes}
    try:
        order = list(TopologicalSorter(predecessors).static_order())
    except CycleError as error:
        raise _damaged(f"{error.args[1][0].label} is part of a cycle") from error
    captured = set(outputs).union(*reads.values()).difference(producers, constants, inputs, [""])
    return ParsedGraph(inputs, outputs, constants, order, captured)
