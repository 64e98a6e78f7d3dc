"""Prepares the joint graph of both passes, so that less of it has to be saved."""

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes, free_symbols

from lumora.torch.aliases import root
from lumora.torch.aten import DRAW, TABLE, arguments, is_random, name_of
from lumora.torch.program import obstacles_among

aten = torch.ops.aten


def prepare(graph: Graph) -> list[Node]:
    """Gives the nodes of the forward pass, inputs included."""
    _drop_unread_operands(graph)
    graph.eliminate_dead_code()
    forward = _forward_nodes(graph)
    obstacles = obstacles_among(forward)
    ours = [node for node in forward if node.op == "call_function" and node not in obstacles]
    _share_one_seed(graph, [node for node in ours if is_random(node)])
    for node in ours:
        if node.target in (aten._softmax.default, aten._log_softmax.default):
            _set_statistics_apart(node)
    return _forward_nodes(graph)


def _forward_nodes(graph: Graph) -> list[Node]:
    nodes = [x for x in graph.nodes if x.op != "placeholder" or "tangents" not in str(x.target)]
    while nodes and not (nodes[-1].op == "placeholder" or _tag(nodes[-1]) == "is_forward"):
        nodes.pop()
    return nodes


def _tag(node: Node) -> Any:
    return node.meta.get("partitioner_tag")


def _call(graph: Graph, operation: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node of the forward pass, with its example."""
    node = graph.call_function(operation, args, kwargs)
    with enable_python_dispatcher():
        example = operation(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
    node.meta.update(val=example, partitioner_tag="is_forward")
    return node


def copy_of(node: Node) -> Node:
    first = next(x for x in node.graph.nodes if x.op != "placeholder")
    with node.graph.inserting_before(first if node.op == "placeholder" else node.next):
        return _call(node.graph, aten.clone.default, node)


def _drop_unread_operands(graph: Graph) -> None:
    """An operand that only lends its shape gives way to the symbols in that shape."""
    symbols = find_symbol_binding_fx_nodes(graph)
    for node in graph.nodes:
        if node.op != "call_function" or name_of(node) not in TABLE:
            continue
        if unread := TABLE[name_of(node)].unread:
            before, given = node.args, arguments(node)
            for position, name in enumerate([*given][: len(before)]):
                if name in unread and isinstance(given[name], Node):
                    used = free_symbols(getattr(given[name].meta.get("val"), "shape", ()))
                    node.update_arg(position, [symbols[x] for x in used if x in symbols])
            if obstacles_among([node]):
                node.args = before


def _share_one_seed(graph: Graph, draws: list[Node]) -> None:
    """Each draw becomes a function of one number, so the backward pass can make it again."""
    if not draws:
        return
    like = draws[0].meta["val"]
    like = like if isinstance(like, torch.Tensor) else like[0]
    with graph.inserting_before(draws[0]):
        seed = graph.call_function(aten.randint.default, (1 << 62, []))
    seed.meta.update(val=like.new_empty((), dtype=torch.int64), partitioner_tag="is_forward")
    for number, node in enumerate(draws):
        node.update_kwarg(DRAW, (seed, number))
    for node in graph.nodes:
        if node.op == "call_function" and "attention" in name_of(node) and is_random(node):
            result = root(arguments(node)["out"])  # It is the gradient of a fused attention.
            if result.target is operator.getitem and DRAW in result.all_input_nodes[0].kwargs:
                node.update_kwarg(DRAW, result.all_input_nodes[0].kwargs[DRAW])


def _set_statistics_apart(node: Node) -> None:
    """Only what has a node can be saved, and a row's maximum and total are worth saving."""
    graph, (x, axis, _), example = node.graph, node.args, node.meta["val"]
    if not example.ndim or any(isinstance(size, int) and not size for size in example.shape):
        return
    wide, last = torch.promote_types(example.dtype, torch.float32), node.prev
    with graph.inserting_before(node):
        x = x if example.dtype == wide else _call(graph, aten._to_copy.default, x, dtype=wide)
        shifted = _call(graph, aten.sub.Tensor, x, _call(graph, aten.amax.default, x, [axis], True))
        powers = _call(graph, aten.exp.default, shifted)
        total = _call(graph, aten.sum.dim_IntList, powers, [axis], True)
        if node.target is aten._softmax.default:
            result = _call(graph, aten.div.Tensor, powers, total)
        else:
            result = _call(graph, aten.sub.Tensor, shifted, _call(graph, aten.log.default, total))
    while (last := last.next) is not node:
        last.meta = node.meta | {"val": last.meta["val"]}
    node.target, node.args = aten._to_copy.default, (result,)
    node.kwargs = {"dtype": example.dtype}
