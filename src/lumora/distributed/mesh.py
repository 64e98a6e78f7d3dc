"""`Mesh`: the ranks of an MPI job, arranged on three axes and used as one device."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lumora.distributed.collectives import Communicator
from lumora.distributed.comm_ops import max_bytes
from lumora.distributed.marks import MARK
from lumora.distributed.program import MeshProgram, RankContext
from lumora.distributed.sharding import MeshAxis
from lumora.distributed.world import select_local_gpu, world
from lumora.errors import LumoraError
from lumora.graph import Graph


class RankUsage(NamedTuple):
    """For each axis of the mesh, `sent` counts bytes and `messages` counts messages."""

    weight_bytes: int
    state_bytes: int
    sent: dict[str, int]
    messages: dict[str, int]
    waiting_seconds: float


class Mesh:
    """Give it as the `device` of `lm.compile` or `models.load`, or to `distributed.Trainer`.

    Every rank makes the same calls with the same arguments, and gets the same whole results.
    Without `data`, that axis takes the ranks that the others leave. `device` is each rank's own.
    """

    def __init__(
        self, data: int | None = None, tensor: int = 1, pipeline: int = 1, *, device: str = "cpu"
    ) -> None:
        # Tensor ranks communicate the most. Last here, they are neighbours and share a machine.
        shape = {"pipeline": pipeline, "data": 1 if data is None else data, "tensor": tensor}
        for name, size in shape.items():
            if type(size) is not int or size < 1:
                raise LumoraError(f"Mesh: {name} must be a positive integer, not {size!r}")
        if device == "cuda":
            select_local_gpu()
        job = world().all
        if data is None:
            shape["data"] = max(job.size // (tensor * pipeline), 1)
        self.shape, self.device, self.rank, self.size = shape, device, job.rank, job.size
        needed = prod(shape.values())
        if needed != job.size:
            problem = f"a mesh of {self._sizes()} needs {needed} ranks, but the job has {self.size}"
            raise LumoraError(f"{problem}: start it with `mpiexec -n {needed}`")
        if any(other != shape for other in world().all_gather(shape)):
            raise LumoraError("Mesh: every rank must give the same sizes")
        coordinates = np.unravel_index(self.rank, tuple(shape.values()))
        self.coordinates = dict(zip(shape, map(int, coordinates), strict=True))
        axes = {name: MeshAxis(name, shape[name], self.coordinates[name]) for name in shape}
        groups = {name: job.Split(self._first_rank_along(name), self.rank) for name in shape}
        self._context = RankContext(axes, Communicator(groups, device), device, repr(self))

    def __repr__(self) -> str:
        return f"rank {self.rank} of {self._sizes()}"

    def agree(self, value: Any) -> Any:
        """The value that rank 0 passes, on every rank."""
        return world().all_gather(value if self.rank == 0 else None)[0]

    def usage(self) -> RankUsage:
        """What this rank holds for the programs that are alive, and what it has sent so far."""
        context, comm = self._context, self._context.comm
        weights = sum(map(max_bytes, context.weights))
        states = sum(shard.nbytes for shard in context.shards.values() if shard.is_here)
        return RankUsage(weights, states, dict(comm.sent), dict(comm.messages), world().waited)

    def keeps(self, label: tuple[Any, ...]) -> bool:
        """For `lm.compile`: whether a call with this label is a mark that must not be inlined."""
        return label[0] == MARK and self.shape[label[1].mesh_axis] > 1

    def program(self, graph: Graph, sizes: Any, options: Any, build: Callable[..., Any]) -> Any:
        """For `lm.compile`: compile the graph, with `build` for each rank's own device."""
        with self._context.lock:
            return MeshProgram(self._context, graph, sizes, options, build)

    def _sizes(self) -> str:
        return " x ".join(f"{self.shape[x]} {x}" for x in ("data", "tensor", "pipeline"))

    def _first_rank_along(self, axis: str) -> int:
        """It identifies the group of ranks that differ from this one only along `axis`."""
        first = self.coordinates | {axis: 0}
        return int(np.ravel_multi_index(tuple(first.values()), tuple(self.shape.values())))
