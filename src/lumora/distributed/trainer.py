"""`Trainer` on a mesh. It adds marks to the loss, and never holds a whole model on one rank."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import wraps
from os import PathLike
from typing import Any

import numpy as np

import lumora as lm
from lumora import train
from lumora.distributed.marks import split
from lumora.distributed.mesh import Mesh
from lumora.distributed.stage_boundaries import add_stage_boundaries
from lumora.distributed.states import BorrowedState
from lumora.distributed.world import world
from lumora.graph import trees


class Trainer(train.Trainer):
    """`train.Trainer`, whose steps the ranks of `mesh` share. Each rank is given the whole batch.

    The data ranks shard the batch along its first axis. The pipeline ranks each take a stage of
    the model, through which the `accumulate` microbatches follow each other. `splits` maps patterns
    of parameter names to the axis that the tensor ranks shard.

    `params` are not copied: each rank reads its shards of them at the first step.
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
        self._is_first_rank, axes = mesh.rank == 0, _match_splits(params, splits or {})

        @wraps(loss, updated=())
        def marked_loss(params: Any, *batch: Any, **extras: Any) -> Any:
            params, batch = _shard_params(params, axes), train.map_tree(_shard_rows, batch)
            leaves, structure = trees.flatten(loss(params, *batch, **extras))
            # Stages are chosen before differentiation, so that the backward pass mirrors them.
            roots = [lm.asarray(x).node for x in leaves]
            nodes = add_stage_boundaries(roots, mesh.shape["pipeline"])
            return trees.unflatten(structure, map(lm.Tensor, nodes))

        super().__init__(marked_loss, params, optimizer, device=mesh, **options)
        self._like = train.map_tree(lambda state: state.template, self.states)

    def save(self, path: str | PathLike[str]) -> None:
        """Rank 0 writes the file that a single process would, gathering one tensor at a time."""
        states = train.named_leaves(self.states)
        values = (states[name].gather() for name in sorted(states))

        def write() -> None:
            try:
                if self._is_first_rank:
                    train.stream_checkpoint(path, self._like, values)
            finally:
                for _ in values:  # Every rank takes part in every gather, even after an error.
                    pass

        world().run_on_all(write)

    def restore(self, path: str | PathLike[str]) -> None:
        """The file may be from any mesh, or from a single process. Every rank reads it."""
        verify = self._is_first_rank
        arrays = world().run_on_all(lambda: train.map_checkpoint(path, self._like, verify))
        train.map_tree(BorrowedState.borrow, self.states, arrays)

    def new_state(self, initial: Any) -> lm.State:
        return BorrowedState(np.asarray(lm.asarray(initial)))


def _match_splits(params: Any, splits: Mapping[str, int]) -> dict[str, int]:
    """The axis for each parameter whose name matches a pattern."""
    names, axes = list(train.named_leaves(params)), dict[str, int]()
    for pattern, axis in splits.items():
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            known = ", ".join(names[:6])
            raise lm.LumoraError(f"splits: {pattern!r} matches no parameter, such as {known}")
        axes |= dict.fromkeys(matches, axis)
    return axes


def _shard_params(params: Any, axes: Mapping[str, int]) -> Any:
    leaves = train.named_leaves(params)
    leaves |= {name: split(leaves[name], tensor=axis, name=name) for name, axis in axes.items()}
    return trees.unflatten(trees.flatten(params)[1], leaves.values())


def _shard_rows(x: Any) -> Any:
    return split(x, data=0, name="a batch") if isinstance(x, lm.Tensor) and x.ndim else x
