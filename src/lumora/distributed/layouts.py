"""How a tensor lies across the ranks of one axis of a mesh."""

from collections.abc import Iterable
from enum import Enum
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lumora.graph import Node

Shape: TypeAlias = tuple[Any, ...]
# These only say again where elements lie, so each reader can make its own.
REARRANGING = ("reshape", "permute", "broadcast")


class Unsplit(Enum):
    WHOLE = "each rank has all of it"
    PARTIAL = "it is the sum of what the ranks have"


WHOLE, PARTIAL = Unsplit.WHOLE, Unsplit.PARTIAL


class Split(NamedTuple):
    """Blocks along `axis` are dealt to the ranks in turn.

    Most splits have one block for each rank. With more, a split survives a merging of axes, and
    the queries, keys and values that one matrix holds can each be split by heads.
    """

    axis: int
    block: int

    def fits(self, shape: Shape, ranks: int) -> bool:
        return self.block > 0 and shape[self.axis] % (self.block * ranks) == 0

    def dealt(self, shape: Shape, ranks: int) -> Shape:
        """`shape`, with three axes in the place of this one: rounds, ranks and a block."""
        rounds = shape[self.axis] // (self.block * ranks)
        return (*shape[: self.axis], rounds, ranks, self.block, *shape[self.axis + 1 :])


Layout: TypeAlias = Split | Unsplit


def local_shape(shape: Shape, layout: Layout, ranks: int) -> Shape:
    if not isinstance(layout, Split):
        return shape
    return (*shape[: layout.axis], shape[layout.axis] // ranks, *shape[layout.axis + 1 :])


class Axis(NamedTuple):
    """An axis of the mesh, and this rank's place along it."""

    name: str
    ranks: int
    place: int


class Cut(NamedTuple):
    axis: Axis
    split: Split


def part(array: NDArray[Any], cuts: Iterable[Cut]) -> NDArray[Any]:
    """What this rank holds of an array. With one block for each rank, it is a view."""
    for axis, split in cuts:
        blocks = array.reshape(split.dealt(array.shape, axis.ranks))
        own = np.moveaxis(blocks, split.axis + 1, 0)[axis.place]
        array = own.reshape(local_shape(array.shape, split, axis.ranks))
    return array


def most_bytes(node: Node) -> int:
    return prod(getattr(size, "high", size) for size in node.shape) * node.dtype.itemsize


def base(node: Node) -> Node:
    """What is sent, if `node` is wanted elsewhere."""
    while node.op in REARRANGING:
        node = node.inputs[0]
    return node
