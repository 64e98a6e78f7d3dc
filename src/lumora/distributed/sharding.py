"""How a tensor is distributed along one axis of a mesh: replicated, sharded or as a partial sum."""

from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[Any, ...]


class Unsharded(Enum):
    REPLICATED = "every rank has the whole tensor"
    PARTIAL = "the tensor is the sum of what the ranks have"


REPLICATED, PARTIAL = Unsharded.REPLICATED, Unsharded.PARTIAL


class Sharded(NamedTuple):
    """Block-cyclic: blocks of `block` elements along `axis` go to the ranks in rotation.

    Usually there is one block for each rank. With more, a sharding survives a reshape that merges
    axes, and the queries, keys and values of one fused matrix can each be sharded by heads.
    """

    axis: int
    block: int

    def divides(self, shape: Shape, ranks: int) -> bool:
        return self.block > 0 and shape[self.axis] % (self.block * ranks) == 0

    def blocked(self, shape: Shape, ranks: int) -> Shape:
        """`shape` with this axis split into three: (cycles, ranks, block)."""
        cycles = shape[self.axis] // (self.block * ranks)
        return (*shape[: self.axis], cycles, ranks, self.block, *shape[self.axis + 1 :])


Sharding: TypeAlias = Sharded | Unsharded


class MeshAxis(NamedTuple):
    """An axis of the mesh, with this rank's `coordinate` along it."""

    name: str
    ranks: int
    coordinate: int

    def local_shape(self, shape: Shape, sharding: Sharding) -> Shape:
        if not isinstance(sharding, Sharded):
            return shape
        axis = sharding.axis
        return (*shape[:axis], shape[axis] // self.ranks, *shape[axis + 1 :])

    def local_shard(self, array: NDArray[Any], sharding: Sharding) -> NDArray[Any]:
        """This rank's shard of an array. With one block for each rank, it is a view."""
        if not isinstance(sharding, Sharded):
            return array
        blocks = np.asanyarray(array).reshape(sharding.blocked(array.shape, self.ranks))
        own = np.moveaxis(blocks, sharding.axis + 1, 0)[self.coordinate]
        return own.reshape(self.local_shape(array.shape, sharding))


MeshSharding: TypeAlias = dict[MeshAxis, Sharding]  # In the order in which they are applied.


def shard_over_mesh(array: NDArray[Any], shardings: MeshSharding) -> NDArray[Any]:
    for axis, sharding in shardings.items():
        array = axis.local_shard(array, sharding)
    return array
