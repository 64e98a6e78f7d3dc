"""The kinds of node that exist only while a graph is being distributed. No back end sees one.

An `exchange` communicates between ranks, and the graph is cut into programs there.
A `copies` node bundles the versions of one value during a rewrite that gives it several.
`max_bytes` and `strip_views` say what communicating a value would cost.
"""

from collections.abc import Mapping
from math import prod
from typing import Any, Literal, NamedTuple

import lumora as lm
from lumora.graph import Node, high, make, primitives

# These ops only re-index their input, so each reader can redo them at no cost.
FREE_VIEWS = ("reshape", "permute", "broadcast")


class Collective(NamedTuple):
    kind: Literal["all_reduce", "all_gather"]
    mesh_axis: str


class SendRecv(NamedTuple):
    """From the pipeline stage `source` to the stage `target`."""

    source: int
    target: int
    tag: int


def all_reduce(x: Node, mesh_axis: str) -> Node:
    """The sum of `x` over the ranks."""
    if x.dtype in (lm.bool, lm.float16, lm.bfloat16):  # MPI cannot add these.
        return primitives.cast(all_reduce(primitives.cast(x, lm.float32), mesh_axis), x.dtype)
    return make("exchange", (x,), x.dtype, x.shape, Collective("all_reduce", mesh_axis), x.line)


def all_gather(x: Node, mesh_axis: str, ranks: int) -> Node:
    """Every rank's `x`, stacked on a new first axis."""
    shape = (ranks, *x.shape)
    return make("exchange", (x,), x.dtype, shape, Collective("all_gather", mesh_axis), x.line)


def send_recv(x: Node, route: SendRecv) -> Node:
    return make("exchange", (x,), x.dtype, x.shape, route, x.line)


def bundle(original: Node, copies: Mapping[Any, Node]) -> Node:
    """One node for all `copies` of `original`, keyed by sharding or by pipeline stage."""
    return make("copies", tuple(copies.values()), original.dtype, original.shape, tuple(copies))


def unbundle(node: Node) -> dict[Any, Node]:
    return dict(zip(node.attr, node.inputs, strict=True))


def max_bytes(node: Node) -> int:
    """The node's size when each dynamic dimension is at its upper bound."""
    return prod(map(high, node.shape)) * node.dtype.itemsize


def strip_views(node: Node) -> Node:
    """The value under any free views, which is what is sent if another rank needs `node`."""
    while node.op in FREE_VIEWS:
        node = node.inputs[0]
    return node
