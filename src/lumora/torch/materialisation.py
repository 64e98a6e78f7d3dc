"""Finds the ATen results that Lumora would materialise, if both passes were one program.

`partition.py` saves those for the backward pass. To find them, the joint graph is traced at the
sizes of the first call, and the compiler is asked for its fusion boundaries.
"""

import operator
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves, tree_map

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph import primitives, trace, walk
from lumora.torch.aliasing import view_source
from lumora.torch.symbols import SYMBOLIC_TYPES, is_int_expr, is_size_expr, symbols_in, sympy_expr
from lumora.torch.tensors import DTYPES, UNKNOWN_SIZE, size_hint
from lumora.torch.translation import FxTranslator


def materialised_nodes(graph: Graph, unsupported: Collection[Node]) -> set[Node]:
    """An operation counts if a materialised primitive of its own is as large as its result."""
    values: dict[Node, Any] = {}
    materialised = lm.stored_nodes(trace(lambda: _translate(graph, unsupported, values)))
    seen: set[Any] = set()
    largest: dict[Node, int] = {}  # The size of each operation's largest materialised primitive.
    for node, value in values.items():
        own = {*walk((x.node for x in _tensors(value)), stop=seen.__contains__)} - seen
        seen |= own
        largest[node] = max((size_hint(prod(x.shape)) for x in own & materialised), default=-1)
    found = set()
    for node, value in reversed(values.items()):
        if not isinstance(value, lm.Tensor):
            continue
        producer = node.all_input_nodes[0] if node.target is operator.getitem else node
        if node in found or max(largest[node], largest[producer]) >= size_hint(value.size):
            found.add(node)
            # Materialising a view of a whole tensor is as good as materialising that tensor.
            source = view_source(node)
            if source and value.size == sum(size_hint(x.size) for x in _tensors(values[source])):
                found.add(source)
    return found - _quadratic_nodes(graph)


def _tensors(value: Any) -> list[lm.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, lm.Tensor)]


def _translate(graph: Graph, unsupported: Collection[Node], values: dict[Node, Any]) -> Any:
    """Fills `values` with each node's traced value, and returns the outputs of the trace.

    An untranslated node's operands are outputs, and its results are new inputs.
    """
    examples = tree_leaves([node.meta.get("val") for node in graph.nodes])
    sizes = dict.fromkeys(symbols_in(examples), UNKNOWN_SIZE)
    for size in tree_leaves([[*getattr(x, "shape", [x])] for x in examples]):
        if isinstance(size, torch.SymInt) and sympy_expr(size).is_Symbol:
            sizes[sympy_expr(size)] = size_hint(size)
    translator = FxTranslator(sizes, {}, lm.Tensor(primitives.placeholder(lm.int64, ())))
    translator.values = values
    outputs = []
    for node in graph.nodes:
        if is_int_expr(node):
            continue
        if node.op == "call_function" and node not in unsupported and not is_size_expr(node):
            with suppress(ShapeError, IndexError):  # A size that depends on data was guessed.
                translator.translate(node)
        if node not in values:
            outputs += _tensors([values.get(x) for x in node.all_input_nodes])
            values[node] = tree_map(_placeholder_like, node.meta.get("val"))
    return outputs


def _placeholder_like(example: Any) -> Any:
    if isinstance(example, torch.SymFloat):
        return lm.Tensor(primitives.placeholder(lm.float64, ()), weak=True)
    if not isinstance(example, torch.Tensor):
        return size_hint(example) if isinstance(example, SYMBOLIC_TYPES) else example
    dtype = DTYPES.get(example.dtype, lm.float32)
    return lm.Tensor(primitives.placeholder(dtype, tuple(map(size_hint, example.shape))))


def _quadratic_nodes(graph: Graph) -> set[Node]:
    """Results such as attention scores, which are quadratic in a dynamic size but their inputs not.

    They may be small at the first call and huge later, so they are never saved.
    """
    found: set[Node] = set()
    for node in filter(_is_quadratic, graph.nodes):
        operands = node.all_input_nodes
        is_first = operands and not any(map(_is_quadratic, operands))
        if is_first or not found.isdisjoint(operands):
            found.add(node)
    return found


def _is_quadratic(node: Node) -> bool:
    """Whether one symbol appears in several axes of the node's shape."""
    sizes = map(sympy_expr, getattr(node.meta.get("val"), "shape", ()))
    return max(Counter(x for size in sizes for x in size.free_symbols).values(), default=0) > 1
