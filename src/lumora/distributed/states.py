"""A state on a mesh. Each rank holds only its part, for as long as nothing else wants the value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.distributed.collectives import Collectives
from lumora.distributed.layouts import WHOLE, Cut, Layout, part
from lumora.distributed.pipeline import EVERY
from lumora.distributed.world import world


class Borrowing(lm.State):
    """A state that reads its value from an array, and only when and as far as that is needed."""

    def borrow(self, array: NDArray[Any]) -> None:
        self._current = array

    @property
    def outline(self) -> NDArray[Any]:
        """An array of its shape and type, which takes no memory."""
        return np.broadcast_to(np.zeros((), self._host.dtype), self._host.shape)

    @property
    def current(self) -> Any:
        """Its value where it lies, of which `np.asarray` gives a copy that is not kept."""
        return self._current


class Shard:
    """The memory of a state, to which `local` is this rank's part. `owner` is its stage."""

    def __init__(
        self, local: lm.State, cuts: Sequence[Cut], owner: int, stage: int, link: Collectives
    ) -> None:
        self.local, self.owner, self.is_here = local, owner, owner in (EVERY, stage)
        self._cuts, self._link, self._is_fresh = cuts, link, True
        self.shape, self.dtype = local.array.shape, local.array.dtype

    def layout(self, mesh_axis: str) -> Layout:
        return next((cut.split for cut in self._cuts if cut.axis.name == mesh_axis), WHOLE)

    def __setitem__(self, everything: Any, whole: NDArray[Any]) -> None:
        if self.is_here:
            own = part(whole, self._cuts)
            # Zeros that are never written take no memory, as with most of a cache.
            if not self._is_fresh or own.view(f"u{own.itemsize}").any():
                self.local.array[...] = own
        self._is_fresh = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Every rank must ask for it, unless each has all of it."""
        array, link = self.local.array, self._link
        if self.owner == EVERY and not self._cuts:
            return array
        with world().together():
            if self.owner != EVERY:
                array = link.spread(array, self.shape, self.dtype, self.owner)
                link.finish()
            for axis, split in reversed(self._cuts):
                every = link.stack(axis.name, array)
                link.finish()
                shape = list(array.shape)
                shape[split.axis] *= axis.ranks
                dealt, at = split.dealt(tuple(shape), axis.ranks), split.axis + 1
                blocks = np.asarray(every).reshape(axis.ranks, *dealt[:at], *dealt[at + 1 :])
                array = np.moveaxis(blocks, 0, at).reshape(shape)
        return np.asarray(array)
