"""An `lm.State` on a mesh. Each rank holds its own shard, and reading the value gathers them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.distributed.collectives import Communicator
from lumora.distributed.sharding import MeshSharding, Sharded, shard_over_mesh
from lumora.distributed.stage_assignment import ALL_STAGES
from lumora.distributed.world import world


class BorrowedState(lm.State):
    """A state whose value stays in another's array, so that a rank copies only its own shard."""

    def __init__(self, array: NDArray[Any]) -> None:
        # These zeros give the shape and type. They take no memory unless the whole value is read.
        self.array = self.template = lm.State.zeros(array.shape, array.dtype).array
        self.borrow(array)

    def borrow(self, array: NDArray[Any]) -> None:
        self.latest = array

    def gather(self) -> NDArray[Any]:
        """The whole value. Unlike `array`, this keeps no copy of it."""
        return np.asarray(self.latest)


class StateShard:
    """A state's storage on a mesh, which `State.on` assigns to and reads like an array.

    `local` is this rank's shard. It is in use only if this `stage` is the `owner`, or all are.
    """

    def __init__(
        self, local: lm.State, shardings: MeshSharding, owner: int, stage: int, comm: Communicator
    ) -> None:
        self.local, self.shardings, self.owner, self._comm = local, shardings, owner, comm
        self.is_here, self.nbytes = owner in (ALL_STAGES, stage), local.array.nbytes
        self._is_untouched = True

    def __setitem__(self, _: Any, whole: NDArray[Any]) -> None:
        if self.is_here:
            own = shard_over_mesh(whole, self.shardings)
            # Zeros that are never written take no memory, and most of a KV cache is such zeros.
            if not self._is_untouched or own.view(f"u{own.itemsize}").any():
                self.local.array[...] = own
        self._is_untouched = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """The whole value. Every rank must ask for it, unless it is replicated."""
        array = self.local.array
        sharded = [(axis, x) for axis, x in self.shardings.items() if isinstance(x, Sharded)]
        if self.owner == ALL_STAGES and not sharded:
            return array
        with world().collective_call():
            if self.owner != ALL_STAGES:
                array = self._comm.broadcast(array, array.shape, array.dtype, self.owner)
                self._comm.wait()
            for axis, sharding in reversed(sharded):
                gathered = self._comm.all_gather(axis.name, array)
                self._comm.wait()
                shape = list(array.shape)
                shape[sharding.axis] *= axis.ranks
                blocks = np.asarray(gathered).reshape(axis.ranks, *sharding.blocked(array.shape, 1))
                array = np.moveaxis(blocks, 0, sharding.axis + 1).reshape(shape)
        return np.asarray(array)
