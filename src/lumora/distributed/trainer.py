"""`Trainer` on a mesh."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import wraps
from typing import Any

import numpy as np

import lumora as lm
from lumora import train
from lumora.distributed.marks import split
from lumora.distributed.mesh import Mesh
from lumora.distributed.stages import cut_in_stages
from lumora.distributed.states import Borrowing
from lumora.distributed.world import world
from lumora.graph import trees
from lumora.train import checkpoints
from lumora.train.trees import map_named


class Trainer(train.Trainer):
    """`train.Trainer`, whose steps the ranks of `mesh` share. Each rank is given the whole batch.

    A batch is split along its first axis among the data ranks, and the model is cut into stages
    for the pipeline ranks, through which the `accumulate` parts of a batch follow each other.
    `splits` maps patterns for the names of parameters to the axis that tensor ranks split.

    `params` are not copied: each rank reads its part of them at the first step.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        optimizer: train.Optimizer,
        *,
        mesh: Mesh,
        splits: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        if "device" in options:
            raise lm.LumoraError("Trainer: give the device to the Mesh")
        self._mesh, self._axes = mesh, _axes_by_name(params, splits or {})

        @wraps(loss, updated=())
        def marked(params: Any, *batch: Any, **extras: Any) -> Any:
            result = loss(map_named(self._split, params), *_by_rows(batch), **extras)
            leaves, structure = trees.flatten(result)
            roots = cut_in_stages([lm.asarray(x).node for x in leaves], mesh.shape["pipeline"])
            return trees.unflatten(structure, map(lm.Tensor, roots))

        super().__init__(marked, params, optimizer, device=mesh, **options)

    def save(self, path: checkpoints.Place) -> None:
        """Rank 0 writes the file that one process would, and holds one tensor at a time."""
        states = train.named_leaves(self._states)
        kinds = train.map_tree(lambda state: state.outline, self._states)
        values = (np.asarray(states[name].current) for name in checkpoints.order(kinds))

        def write(values: Iterator[Any] = values) -> None:
            try:
                if self._mesh.rank == 0:
                    checkpoints.write(path, kinds, values)
            finally:
                for _ in values:  # Every rank takes part in collecting every tensor.
                    pass

        world().as_one(write)

    def restore(self, path: checkpoints.Place) -> None:
        """The file may be from any mesh, or from one process. Every rank reads it."""
        kinds = train.map_tree(lambda state: state.outline, self._states)
        is_first = self._mesh.rank == 0
        found = world().as_one(lambda: checkpoints.mapped(path, kinds, verify=is_first))
        train.map_tree(Borrowing.borrow, self._states, found)

    def _state(self, start: Any) -> lm.State:
        array = np.asarray(lm.asarray(start))
        state = Borrowing.zeros(array.shape, array.dtype)
        state.borrow(array)
        return state

    def _split(self, name: str, x: lm.Tensor) -> lm.Tensor:
        return split(x, tensor=self._axes[name], name=name) if name in self._axes else x


def _axes_by_name(params: Any, splits: Mapping[str, int]) -> dict[str, int]:
    names, axes = train.named_leaves(params), dict[str, int]()
    for pattern, axis in splits.items():
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            known = ", ".join(list(names)[:6])
            raise lm.LumoraError(f"splits: {pattern!r} matches no parameter, such as {known}")
        axes |= dict.fromkeys(matches, axis)
    return axes


def _by_rows(batch: Any) -> Any:
    leaves, structure = trees.flatten(batch)
    rows = (
        split(x, data=0, name="a batch") if isinstance(x, lm.Tensor) and x.ndim else x
        for x in leaves
    )
    return trees.unflatten(structure, rows)
