"""Splits the joint graph into a forward and a backward pass, by choosing which values to save.

A value is saved if Lumora would materialise it anyway. The backward pass rematerialises the rest.
"""

import operator
from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch._functorch.partitioners import _extract_fwd_bwd_modules, must_recompute
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import (
    find_symbol_binding_fx_nodes,
    free_symbols,
    free_unbacked_symbols,
)
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from lumora.torch.aliasing import view_base, view_source
from lumora.torch.aten.table import SEED_KEYWORD, SEED_LIMIT, TABLE, arguments, is_random, op_name
from lumora.torch.materialisation import materialised_nodes
from lumora.torch.softmax_rewrites import add_node, decompose_softmax, reuse_weighted_sum
from lumora.torch.symbols import SYMBOLIC_TYPES, is_size_expr
from lumora.torch.tensors import size_hint
from lumora.torch.translation import find_unsupported

aten = torch.ops.aten


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: Any
) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`. The joint graph gives the forward results, then gradients."""
    graph = joint.graph
    outputs: Any = graph.output_node().args[0]
    _hoist_late_results(graph, outputs[:num_fwd_outputs])
    forward = dict.fromkeys(_prepare_joint_graph(graph))  # An ordered set.
    outputs = graph.output_node().args[0]
    backward = [x for x in graph.nodes if x not in forward and x.op == "call_function"]
    # Where the backward pass only asks for a tensor's size, the size is saved instead.
    sizes = [x for x in backward if is_size_expr(x) and _reads_tensor_in(forward, x)]
    backward = [x for x in backward if x not in sizes]
    needed = {x for node in backward for x in node.all_input_nodes if x in forward}
    needed |= {x for x in outputs[num_fwd_outputs:] if isinstance(x, Node) and x in forward}

    # The caller may overwrite an input or a result, unless eager PyTorch would have saved it too.
    user_visible = {view_base(x) for x in outputs[:num_fwd_outputs] if isinstance(x, Node)}
    user_visible |= {x for x in forward if x.op == "placeholder"}
    overwritable = {x for x in user_visible - {*map(view_base, needed)} if _is_tensor(x)}

    saved, rematerialised = _choose_saved([*forward], needed, overwritable)
    # Without these tags, PyTorch puts whatever has an effect, such as a check, into both passes.
    for node in forward:
        if node.op == "call_function" and node not in rematerialised:
            node.meta["partitioner_tag"] = "must_be_in_forward"
    for node in backward:
        node.meta["partitioner_tag"] = "must_be_in_backward"
    numbers = [x for x in saved if isinstance(x.meta.get("val"), SYMBOLIC_TYPES)]
    tensors = [x for x in saved if x not in numbers]
    tensors = [_save_copy(x, rematerialised) if x in overwritable else x for x in tensors]
    return _extract_fwd_bwd_modules(
        joint, tensors, numbers + sizes, num_fwd_outputs=num_fwd_outputs
    )


def _choose_saved(
    forward: list[Node], needed: set[Node], overwritable: set[Node]
) -> tuple[list[Node], set[Node]]:
    """The nodes to save and those to rematerialise, which together provide the `needed` ones."""
    if not forward:
        return [], set()
    graph = forward[0].graph
    unsupported = find_unsupported(graph.nodes)
    materialised = materialised_nodes(graph, unsupported)
    data_dependent: set[Node] = set()  # The others follow from sizes and the seed, as masks do.
    for node in forward:
        is_data = _is_tensor(node) and (node.op == "placeholder" or node in unsupported)
        if is_data or not data_dependent.isdisjoint(node.all_input_nodes):
            data_dependent.add(node)

    def should_save(node: Node) -> bool:
        if node.op != "call_function" or node in unsupported:
            return node.op != "get_attr"
        if not _is_tensor(node):
            return is_size_expr(node) and isinstance(node.meta["val"], SYMBOLIC_TYPES)
        if is_random(node) or node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            return True
        if view_source(node) or node not in data_dependent or _is_checkpointed(node):
            return False
        # Rematerialising it would need copies of these operands, which may be no smaller than it.
        copied = [x for x in map(view_base, node.all_input_nodes) if x in overwritable]
        return node in materialised or any(_bytes(node) <= _bytes(x) for x in copied)

    pending, saved, rematerialised = set(needed), [], set()
    for node in reversed(forward):
        if node in pending and should_save(node):
            saved.append(node)
        elif node in pending:
            rematerialised.add(node)
            pending.update(node.all_input_nodes)
    return saved[::-1], rematerialised


def _save_copy(node: Node, rematerialised: set[Node]) -> Node:
    """Adds a copy of a value that the caller may overwrite, for the backward pass to read."""
    first = next(x for x in node.graph.nodes if x.op != "placeholder")
    with node.graph.inserting_before(first if node.op == "placeholder" else node.next):
        copy = add_node(node.graph, {"partitioner_tag": "is_forward"}, aten.clone.default, node)
    node.replace_all_uses_with(copy, rematerialised.__contains__)
    return copy


def _is_checkpointed(node: Node) -> bool:
    """Whether it is inside a `torch.utils.checkpoint`, and is not an input of the next one."""
    part = node.meta.get("ac_graph_id")
    return must_recompute(node) and all(x.meta.get("ac_graph_id", part) == part for x in node.users)


def _reads_tensor_in(nodes: Collection[Node], node: Node) -> bool:
    return any(_is_tensor(x) and x in nodes for x in node.all_input_nodes)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _bytes(node: Node) -> int:
    return prod(map(size_hint, node.meta["val"].shape)) * node.meta["val"].element_size()


def _hoist_late_results(graph: Graph, results: Any) -> None:
    """PyTorch remakes a view of an updated tensor after the backward pass. This moves it before."""
    forward = _forward_nodes(graph)
    known = {*forward, *graph.find_nodes(op="placeholder")}
    first_backward = next(x for x in graph.nodes if x not in known)

    def hoist(node: Node) -> None:
        nonlocal first_backward
        if node in known:
            return
        for operand in node.all_input_nodes:
            hoist(operand)
        known.add(node)
        node.meta["partitioner_tag"] = "is_forward"
        if node is first_backward:
            first_backward = node.next
        else:
            first_backward.prepend(node)

    map_arg(results, hoist)


def _prepare_joint_graph(graph: Graph) -> list[Node]:
    """Rewrites the graph so that less must be saved. Returns the forward nodes and inputs."""
    _drop_shape_only_operands(graph)
    graph.eliminate_dead_code()
    forward = _forward_nodes(graph)
    unsupported = find_unsupported(forward)
    supported = [node for node in forward if node.op == "call_function" and node not in unsupported]
    _share_one_seed(graph, [node for node in supported if is_random(node)])
    for node in graph.find_nodes(op="call_function", target=aten._softmax_backward_data.default):
        reuse_weighted_sum(node, supported)
    for node in supported:
        if node.target in (aten._softmax.default, aten._log_softmax.default):
            if free_unbacked_symbols(node.meta["val"]):  # Its axis may be empty, with no maximum.
                continue
            decompose_softmax(node)
    return _forward_nodes(graph)


def _forward_nodes(graph: Graph) -> list[Node]:
    """All nodes up to the last one of the forward pass, except the incoming gradients."""
    nodes = [x for x in graph.nodes if x.op != "placeholder" or "tangents" not in str(x.target)]
    for count, node in reversed(list(enumerate(nodes, 1))):
        if node.op == "placeholder" or node.meta.get("partitioner_tag") == "is_forward":
            return nodes[:count]
    return []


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
