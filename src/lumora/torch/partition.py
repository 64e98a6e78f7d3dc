"""Divides the joint graph into two passes. What Lumora would store is saved; the rest is redone."""

from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch._functorch.partitioners import _extract_fwd_bwd_modules, must_recompute
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from lumora.torch.aliases import root, viewed
from lumora.torch.aten import is_random
from lumora.torch.joint import copy_of, prepare
from lumora.torch.program import obstacles_among
from lumora.torch.storage import stored_results
from lumora.torch.symbols import SYMBOLIC, is_computable
from lumora.torch.tensors import hint


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: Any
) -> tuple[GraphModule, GraphModule]:
    graph = joint.graph
    forward = dict.fromkeys(prepare(graph))
    outputs: Any = graph.output_node().args[0]
    gradients = [x for x in outputs[num_fwd_outputs:] if isinstance(x, Node)]
    backward = [x for x in graph.nodes if x not in forward and x.op == "call_function"]
    sizes = [x for x in backward if is_computable(x) and _measures(x, forward)]
    backward = [x for x in backward if x not in sizes]
    read = {x: None for node in backward for x in node.all_input_nodes if x in forward}
    read |= {x: None for x in gradients if x in forward}

    # The caller may overwrite an input or a result, unless eager PyTorch would have saved it too.
    exposed = {root(x) for x in outputs[:num_fwd_outputs] if isinstance(x, Node)}
    exposed |= {x for x in forward if x.op == "placeholder"}
    exposed = {x for x in exposed - {*map(root, read)} if _is_tensor(x)}

    saved, redone = _choose([*forward], read, exposed)
    # PyTorch would put whatever has an effect, such as a check, into both passes.
    for node in forward:
        if node.op == "call_function" and node not in redone:
            node.meta["partitioner_tag"] = "must_be_in_forward"
    for node in backward:
        node.meta["partitioner_tag"] = "must_be_in_backward"
    numbers = [x for x in saved if isinstance(x.meta.get("val"), SYMBOLIC)]
    tensors = [_private(x, redone) if x in exposed else x for x in saved if x not in numbers]
    return _extract_fwd_bwd_modules(
        joint, tensors, numbers + sizes, num_fwd_outputs=num_fwd_outputs
    )


def _choose(
    forward: list[Node], read: Collection[Node], exposed: set[Node]
) -> tuple[list[Node], set[Node]]:
    """What is saved and what is computed again, to give the backward pass all that it reads."""
    if not forward:
        return [], set()
    graph = forward[0].graph
    obstacles = obstacles_among(graph.nodes)
    stored = stored_results(graph, obstacles)
    from_data: set[Node] = set()  # All else follows from sizes and the seed, as masks do.
    for node in forward:
        is_given = _is_tensor(node) and (node.op == "placeholder" or node in obstacles)
        if is_given or not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)

    def is_saved(node: Node) -> bool:
        if node.op != "call_function" or node in obstacles:
            return node.op != "get_attr"
        if not _is_tensor(node):
            return is_computable(node) and isinstance(node.meta["val"], SYMBOLIC)
        if is_random(node) or node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            return True
        if viewed(node) or node not in from_data or _is_checkpointed(node):
            return False
        copied = [x for x in map(root, node.all_input_nodes) if x in exposed]
        return node in stored or any(_bytes(node) <= _bytes(x) for x in copied)

    needed, saved, redone = {*read}, [], set()
    for node in reversed(forward):
        if node in needed and is_saved(node):
            saved.append(node)
        elif node in needed:
            redone.add(node)
            needed.update(node.all_input_nodes)
    return saved[::-1], redone


def _private(node: Node, redone: set[Node]) -> Node:
    """A copy for the backward pass to read. The forward pass computes the same from either."""
    copy = copy_of(node)
    node.replace_all_uses_with(copy, redone.__contains__)
    return copy


def _is_checkpointed(node: Node) -> bool:
    """Whether it lies inside `torch.utils.checkpoint`, and is no result for the next such part."""
    part = node.meta.get("ac_graph_id")
    return must_recompute(node) and all(x.meta.get("ac_graph_id", part) == part for x in node.users)


def _measures(node: Node, forward: Collection[Node]) -> bool:
    return any(_is_tensor(x) and x in forward for x in node.all_input_nodes)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _bytes(node: Node) -> int:
    return prod(map(hint, node.meta["val"].shape)) * node.meta["val"].element_size()
