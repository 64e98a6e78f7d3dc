"""Rewrites a softmax in the joint graph, so that less is saved for its backward pass."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lumora.torch.aliasing import view_base

aten = torch.ops.aten
_RESHAPES = (aten.view, aten._unsafe_view, aten.expand, aten.detach, aten.alias, aten.clone)


def add_node(graph: Graph, meta: Any, operation: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node with this metadata, and with a fake tensor that describes its result."""
    node = graph.call_function(operation, args, kwargs)
    with enable_python_dispatcher():
        example = operation(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
    node.meta = meta | {"val": example}
    return node


def decompose_softmax(node: Node) -> None:
    """Gives each row's maximum and sum a node. Those can be saved instead of the whole result."""
    (x, axis, _), example = node.args, node.meta["val"]
    if not example.ndim or any(isinstance(size, int) and not size for size in example.shape):
        return
    add = partial(add_node, node.graph, node.meta)  # They share its checkpoint and source line.
    dtype = torch.promote_types(example.dtype, torch.float32)
    with node.graph.inserting_before(node):
        x = x if example.dtype == dtype else add(aten._to_copy.default, x, dtype=dtype)
        shift = add(aten.neg.default, add(aten.amax.default, x, [axis], True))
        shifted = add(aten.add.Tensor, x, shift)
        exponentials = add(aten.exp.default, shifted)
        total = add(aten.sum.dim_IntList, exponentials, [axis], True)
        if node.target is aten._softmax.default:
            result = add(aten.div.Tensor, exponentials, total)
        else:
            result = add(aten.sub.Tensor, shifted, add(aten.log.default, total))
    node.target, node.args = aten._to_copy.default, (result,)
    node.kwargs = {"dtype": example.dtype}


def reuse_weighted_sum(backward: Node, forward: Collection[Node]) -> None:
    """If the forward pass has `out = p @ v`, then `sum(p * (g @ v.mT))` is `sum(g * out)`.

    The compiler finds this too (`compiler/laws/reuse.py`), but only if both passes are one graph.
    """
    gradient, weights, axis, dtype = backward.args[:4]
    assert isinstance(gradient, Node) and isinstance(weights, Node)
    example, product = backward.meta["val"], _unreshaped(gradient)
    is_plain = example.dtype == dtype and dtype in (torch.float32, torch.float64)
    if not is_plain or axis not in (-1, example.ndim - 1) or product.target is not aten.bmm.default:
        return
    if gradient is not product and gradient.target is not aten.view.default:
        return
    g, transposed = product.all_input_nodes[0], product.all_input_nodes[-1]
    if transposed.target is not aten.permute.default or transposed.args[1] != [0, 2, 1]:
        return
    values = transposed.all_input_nodes[0]
    for out in (x for x in values.users if x.target is aten.bmm.default and x in forward):
        p = out.all_input_nodes[0]
        has_same_rows = statically_known_true(p.meta["val"].shape[-1] == example.shape[-1])
        if out.args[1] is values and _unreshaped(p) is _unreshaped(weights) and has_same_rows:
            return _replace_row_sums(backward, gradient, weights, g, _copy_if_output(out))


def _replace_row_sums(backward: Node, gradient: Node, weights: Node, g: Node, out: Node) -> None:
    add = partial(add_node, backward.graph, backward.meta)
    shape = gradient.args[1] if gradient.target is not aten.bmm.default else None
    with backward.graph.inserting_before(backward):
        sums = add(aten.sum.dim_IntList, add(aten.mul.Tensor, g, out), [-1], True)
        if isinstance(shape, list):
            sums = add(aten.view.default, sums, [*shape[:-1], 1])
        centred = add(aten.sub.Tensor, gradient, sums)
    backward.target, backward.args = aten.mul.Tensor, (weights, centred)


def _copy_if_output(node: Node) -> Node:
    """A copy, if the caller gets this tensor. Eager PyTorch would let the caller overwrite it."""
    if node not in map(view_base, node.graph.output_node().all_input_nodes):
        return node
    with node.graph.inserting_after(node):
        return add_node(node.graph, node.meta, aten.clone.default, node)


def _unreshaped(node: Node) -> Node:
    """The first tensor that has the same elements in the same order."""
    while getattr(node.target, "overloadpacket", None) in _RESHAPES:
        source = node.all_input_nodes[0]
        before, after = source.meta["val"], node.meta["val"]
        has_same_size = statically_known_true(before.numel() == after.numel())
        if before.dtype != after.dtype or not has_same_size:
            break
        node = source
    return node
