"""A loop that ends early, for tensor code that runs a network or a search many times."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import lumora as lm
from lumora.graph import Graph, Node, make, primitives, rebuild, trees, walk

T = TypeVar("T")


def while_loop(
    step: Callable[[T], tuple[lm.Tensor, T]],
    is_running: lm.Tensor,
    carry: T,
    limit: int,
    invariants: Iterable[lm.Tensor] = (),
) -> T:
    """Repeats `is_running, carry = step(carry)` while `is_running`, at most `limit` times.

    A back end may run further iterations, so once `step` has returned false, it must keep returning
    false and the same carry.

    Only `invariants` are computed before the loop. `lm.scan` hoists all that it can, and so would
    store a widened copy of every weight. It works only within a trace.
    """
    final, _ = lm.scan(lambda both, _: (step(both[1]), None), (is_running, carry), length=limit)
    leaves, structure = trees.flatten(final)
    scan = leaves[0].node.inputs[0]
    body, operands = _capturing_only(scan, {_under_views(x.node) for x in invariants})
    loop = replace(scan.attr, body=body, ends_early=True)
    new = make("scan", operands, scan.dtype, (), loop, scan.line)
    results: Any = (lm.Tensor(primitives.scan_result(new, i)) for i in range(len(leaves)))
    return trees.unflatten(structure, results)[1]


def _under_views(node: Node) -> Node:
    """What `lm.scan` hoists of this node, since views stay in the body."""
    while node.op in ("reshape", "permute", "broadcast", "slice"):
        node = node.inputs[0]
    return node


def _capturing_only(scan: Node, invariants: set[Node]) -> tuple[Graph, tuple[Node, ...]]:
    """The body and the operands of `scan`, with other hoisted nodes moved back into the body."""

    def is_captured(node: Node) -> bool:
        return node in invariants or node.op in ("input", "state", "weight")

    body, carries = scan.attr.body, scan.attr.carries
    hoisted = scan.inputs[carries:]
    captured = filter(is_captured, walk(hoisted, stop=is_captured))
    inputs = {x: primitives.placeholder(x.dtype, x.shape) for x in captured}
    inside = dict(zip(body.inputs[carries:], rebuild(hoisted, inputs), strict=True))
    new_body = Graph((*body.inputs[:carries], *inputs.values()), rebuild(body.outputs, inside))
    return new_body, (*scan.inputs[:carries], *inputs)
