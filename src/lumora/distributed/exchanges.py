"""The nodes that cross between ranks. No device sees one: programs are cut where they stand."""

from typing import NamedTuple

import lumora as lm
from lumora.graph import Node, make, primitives


class Collective(NamedTuple):
    """A `sum` over the ranks of a mesh's axis, or a `stack` of their values on a new first axis."""

    kind: str
    mesh_axis: str


class Transfer(NamedTuple):
    """From one stage of the pipeline to another."""

    source: int
    target: int
    tag: int


def summed(x: Node, mesh_axis: str) -> Node:
    if x.dtype in (lm.bool, lm.float16, lm.bfloat16):  # MPI cannot add these.
        return primitives.cast(summed(primitives.cast(x, lm.float32), mesh_axis), x.dtype)
    return make("exchange", (x,), x.dtype, x.shape, Collective("sum", mesh_axis), x.line)


def stacked(x: Node, mesh_axis: str, ranks: int) -> Node:
    shape = (ranks, *x.shape)
    return make("exchange", (x,), x.dtype, shape, Collective("stack", mesh_axis), x.line)


def transferred(x: Node, transfer: Transfer) -> Node:
    return make("exchange", (x,), x.dtype, x.shape, transfer, x.line)
