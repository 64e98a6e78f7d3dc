"""Counts the nodes that a model would have with its functions expanded, without expanding them.

Twenty functions that each call the previous one twice make a million nodes. Counting first lets
such a model be refused at once.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, defs

from lumora.errors import LumoraError
from lumora.onnx.budget import MAX_NODES
from lumora.onnx.table import TABLE

MAX_DEPTH = 32  # Of nested functions and subgraphs, so that Python's stack cannot overflow.
FunctionKey = tuple[str, str, str]  # The domain, name and overload.
CallStack = tuple[FunctionKey | None, ...]  # A subgraph is None.
GraphSizes = Mapping[str, int]  # The node count of each attribute that is a graph.


def check_size(depth: int, nodes: int) -> None:
    if depth > MAX_DEPTH:
        raise LumoraError(f"the model's functions and subgraphs expand more than {MAX_DEPTH} deep")
    if nodes > MAX_NODES:
        problem = f"expand to more than the limit of {MAX_NODES:,} nodes"
        raise LumoraError(f"the model's functions and subgraphs {problem}")


class NodeCounter:
    """Remembers each function's count, for each size of the graphs that it gets as attributes."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self._functions = functions
        self._counts: dict[tuple[FunctionKey, frozenset[tuple[str, int]]], int] = {}

    def count(self, nodes: Iterable[onnx.NodeProto], outer: GraphSizes, stack: CallStack) -> int:
        """Raises at a limit. `outer` describes the attributes of the enclosing function call."""
        check_size(len(stack), 0)
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            sizes = self._graph_sizes(node.attribute, outer, stack)
            if key in self._functions:
                total += 1 + self._count_call(key, sizes, stack)
            else:
                total += 1 + sum(sizes.values()) + _expanded_operators().get(node.op_type, 0)
            check_size(len(stack), total)
        return total

    def _graph_sizes(
        self, attributes: Iterable[AttributeProto], outer: GraphSizes, stack: CallStack
    ) -> dict[str, int]:
        sizes = {}
        for x in attributes:
            if x.ref_attr_name in outer:
                sizes[x.name] = outer[x.ref_attr_name]
            elif x.type == AttributeProto.GRAPH and not x.ref_attr_name:
                sizes[x.name] = self.count(x.g.node, outer, (*stack, None))
        return sizes

    def _count_call(self, key: FunctionKey, sizes: GraphSizes, stack: CallStack) -> int:
        if key in stack:
            raise LumoraError(f"the function {key[1]!r} calls itself, which ONNX does not allow")
        call, function = (key, frozenset(sizes.items())), self._functions[key]
        if call not in self._counts:
            defaults = self._graph_sizes(function.attribute_proto, {}, (*stack, key))
            self._counts[call] = self.count(function.node, {**defaults, **sizes}, (*stack, key))
        return self._counts[call]


@cache
def _expanded_operators() -> dict[str, int]:
    """The size of ONNX's own definition of each operator that has no translator."""
    schemas: Iterable[Any] = (x for x in defs.get_all_schemas() if x.name not in TABLE)
    return {x.name: len(x.function_body.node) for x in schemas if x.has_function}
