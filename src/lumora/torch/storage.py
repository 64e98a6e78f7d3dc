"""Which operations' results Lumora would keep in memory, if both passes were one program."""

import operator
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves, tree_map

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph import primitives, trace, walk
from lumora.torch.aliases import viewed
from lumora.torch.symbols import SYMBOLIC, expression, is_computable
from lumora.torch.tensors import DTYPES, hint
from lumora.torch.translation import Translation


def stored_results(graph: Graph, obstacles: Collection[Node]) -> set[Node]:
    """An operation is many primitives. It counts if one that is stored has its result's size."""
    values: dict[Node, Any] = {}
    stored = lm.stored_nodes(trace(lambda: _translate(graph, obstacles, values)))
    seen: set[Any] = set()
    largest: dict[Node, Any] = {}
    for node, value in values.items():
        own = {*walk((x.node for x in _tensors(value)), seen.__contains__)} - seen
        seen |= own
        largest[node] = max((hint(prod(x.shape)) for x in own & stored), default=-1)
    found = set()
    for node in reversed(values):
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not isinstance(values[node], lm.Tensor):
            continue
        if node in found or max(largest[node], largest[source]) >= values[node].size:
            found.add(node)
            if (shown := viewed(node)) and values[node].size == _size(values[shown]):
                found.add(shown)
    return found - _quadratic(graph)


def _size(value: Any) -> int:
    return sum(hint(x.size) for x in _tensors(value))


def _tensors(value: Any) -> list[lm.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, lm.Tensor)]


def _translate(graph: Graph, obstacles: Collection[Node], values: dict[Node, Any]) -> Any:
    """Traces at the sizes of the first call. What PyTorch runs takes results and gives inputs."""
    examples = tree_leaves([node.meta.get("val") for node in graph.nodes])
    alone = [x for y in examples for x in getattr(y, "shape", [y]) if isinstance(x, torch.SymInt)]
    sizes = dict.fromkeys(free_symbols([x for x in examples if _has_sizes(x)]), 2)
    sizes |= {expression(x): hint(x) for x in alone if expression(x).is_Symbol}
    translation = Translation(sizes, {}, lm.Tensor(primitives.placeholder(lm.int64, ())))
    translation.values = values
    results = []
    for node in graph.nodes:
        example = node.meta.get("val")
        if is_computable(node) and not isinstance(example, torch.SymFloat):
            continue
        if node.op == "call_function" and node not in obstacles and not is_computable(node):
            with suppress(ShapeError, IndexError):  # A size that depends on data was guessed.
                translation.translate(node)
        if node not in values:
            results += _tensors([values.get(x) for x in node.all_input_nodes])
            values[node] = tree_map(_stand_in, example)
    return results


def _has_sizes(example: Any) -> bool:
    return isinstance(example, (torch.Tensor, *SYMBOLIC))


def _stand_in(example: Any) -> Any:
    if isinstance(example, torch.SymFloat):
        return lm.Tensor(primitives.placeholder(lm.float64, ()), weak=True)
    if not isinstance(example, torch.Tensor):
        return hint(example) if isinstance(example, SYMBOLIC) else example
    dtype = DTYPES.get(example.dtype, lm.float32)
    return lm.Tensor(primitives.placeholder(dtype, tuple(map(hint, example.shape))))


def _quadratic(graph: Graph) -> set[Node]:
    """What grows with the square of a dynamic size, unlike its operands. It may start small."""
    found: set[Node] = set()
    for node in graph.nodes:
        operands = node.all_input_nodes
        is_new = operands and not any(map(_is_square, operands))
        if _is_square(node) and (is_new or not found.isdisjoint(operands)):
            found.add(node)
    return found


def _is_square(node: Node) -> bool:
    sizes = map(expression, getattr(node.meta.get("val"), "shape", ()))
    return max(Counter(x for size in sizes for x in size.free_symbols).values(), default=0) > 1
