"""Rewrites AOTAutograd's joint forward and backward graph, so that less has to be saved."""

import operator
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes, free_symbols
from torch.utils._pytree import tree_leaves

from lumora.torch.aliasing import view_base
from lumora.torch.aten.table import SEED_KEYWORD, SEED_LIMIT, TABLE, arguments, is_random, op_name
from lumora.torch.unsupported import find_unsupported

aten = torch.ops.aten


def prepare_joint_graph(graph: Graph) -> list[Node]:
    """Rewrites the graph in place. Returns the nodes of the forward pass, inputs included."""
    _drop_shape_only_operands(graph)
    graph.eliminate_dead_code()
    forward = _forward_nodes(graph)
    unsupported = find_unsupported(forward)
    supported = [node for node in forward if node.op == "call_function" and node not in unsupported]
    _share_one_seed(graph, [node for node in supported if is_random(node)])
    for node in supported:
        if node.target in (aten._softmax.default, aten._log_softmax.default):
            _decompose_softmax(node)
    return _forward_nodes(graph)


def _forward_nodes(graph: Graph) -> list[Node]:
    """All nodes up to the last one of the forward pass, except the incoming gradients."""
    nodes = [x for x in graph.nodes if x.op != "placeholder" or "tangents" not in str(x.target)]
    for count, node in reversed(list(enumerate(nodes, 1))):
        if node.op == "placeholder" or node.meta.get("partitioner_tag") == "is_forward":
            return nodes[:count]
    return []


def _add_node(graph: Graph, meta: Any, operation: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node with this metadata, and with a fake tensor that describes its result."""
    node = graph.call_function(operation, args, kwargs)
    with enable_python_dispatcher():
        example = operation(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
    node.meta = meta | {"val": example}
    return node


def insert_clone(node: Node) -> Node:
    """Adds a clone of the node's value, as early as the graph allows."""
    first = next(x for x in node.graph.nodes if x.op != "placeholder")
    with node.graph.inserting_before(first if node.op == "placeholder" else node.next):
        return _add_node(node.graph, {"partitioner_tag": "is_forward"}, aten.clone.default, node)


def _drop_shape_only_operands(graph: Graph) -> None:
    """Replaces each operand whose values are not read by the symbolic sizes in its shape."""
    symbols = find_symbol_binding_fx_nodes(graph)
    for node in graph.nodes:
        rule = TABLE.get(op_name(node)) if node.op == "call_function" else None
        if rule is None or not rule.shape_only:
            continue
        original = node.args
        for position, (name, x) in enumerate(zip(arguments(node), original, strict=False)):
            if name in rule.shape_only and isinstance(x, Node):
                used = free_symbols(getattr(x.meta.get("val"), "shape", ()))
                node.update_arg(position, [symbols[symbol] for symbol in used if symbol in symbols])
        if find_unsupported([node]):  # PyTorch will run it, and needs the real operands.
            node.args = original


def _share_one_seed(graph: Graph, random_ops: list[Node]) -> None:
    """Derives all random operations from one seed, so the backward pass can repeat their draws."""
    if not random_ops:
        return
    example = tree_leaves(random_ops[0].meta["val"])[0]
    with graph.inserting_before(random_ops[0]):
        seed = graph.call_function(aten.randint.default, (SEED_LIMIT, []))
    seed.meta.update(val=example.new_empty((), dtype=torch.int64), partitioner_tag="is_forward")
    for number, node in enumerate(random_ops):
        node.update_kwarg(SEED_KEYWORD, (seed, number))
    # The gradient of a fused attention must drop the same weights as its forward operation.
    for node in graph.nodes:
        if node.op == "call_function" and "attention" in op_name(node) and is_random(node):
            result = view_base(arguments(node)["out"])
            forward = result.all_input_nodes[0] if result.target is operator.getitem else result
            if SEED_KEYWORD in forward.kwargs:
                node.update_kwarg(SEED_KEYWORD, forward.kwargs[SEED_KEYWORD])


def _decompose_softmax(node: Node) -> None:
    """Gives each row's maximum and sum a node. Those can be saved instead of the whole result."""
    (x, axis, _), example = node.args, node.meta["val"]
    if not example.ndim or any(isinstance(size, int) and not size for size in example.shape):
        return
    add = partial(_add_node, node.graph, node.meta)  # They share its checkpoint and source line.
    dtype = torch.promote_types(example.dtype, torch.float32)
    with node.graph.inserting_before(node):
        x = x if example.dtype == dtype else add(aten._to_copy.default, x, dtype=dtype)
        shifted = add(aten.sub.Tensor, x, add(aten.amax.default, x, [axis], True))
        exponentials = add(aten.exp.default, shifted)
        total = add(aten.sum.dim_IntList, exponentials, [axis], True)
        if node.target is aten._softmax.default:
            result = add(aten.div.Tensor, exponentials, total)
        else:
            result = add(aten.sub.Tensor, shifted, add(aten.log.default, total))
    node.target, node.args = aten._to_copy.default, (result,)
    node.kwargs = {"dtype": example.dtype}
