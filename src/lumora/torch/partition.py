"""Splits the joint graph into a forward and a backward pass, by choosing which values to save.

A value is saved if Lumora would materialise it anyway. The backward pass rematerialises the rest.
"""

from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch._functorch.partitioners import _extract_fwd_bwd_modules, must_recompute
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from lumora.torch.aliasing import view_base, view_source
from lumora.torch.aten.table import is_random
from lumora.torch.joint_graph import insert_clone, prepare_joint_graph
from lumora.torch.materialisation import materialised_nodes
from lumora.torch.symbols import SYMBOLIC_TYPES, is_size_expr
from lumora.torch.tensors import size_hint
from lumora.torch.unsupported import find_unsupported


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: Any
) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`. The joint graph gives the forward results, then gradients."""
    graph = joint.graph
    forward = dict.fromkeys(prepare_joint_graph(graph))  # An ordered set.
    outputs: Any = graph.output_node().args[0]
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
    copy = insert_clone(node)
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
