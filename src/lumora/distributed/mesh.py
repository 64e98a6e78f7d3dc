"""`Mesh`: the ranks of an MPI job, laid out on three axes and used as one device."""

import threading
from collections.abc import Callable
from itertools import count
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

import lumora as lm
from lumora.distributed.collectives import Collectives
from lumora.distributed.layouts import Axis, most_bytes
from lumora.distributed.marks import MARK
from lumora.distributed.program import MeshProgram
from lumora.distributed.states import Shard
from lumora.distributed.world import take_own_gpu, world
from lumora.errors import LumoraError
from lumora.graph import Graph, Node

_numbers = count()


class Usage(NamedTuple):
    """Of one rank. `sent` has bytes, and `messages` their number, for each axis of the mesh."""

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
        sizes = {"pipeline": pipeline, "data": 1 if data is None else data, "tensor": tensor}
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise LumoraError(f"Mesh: {name} must be a positive integer, not {size!r}")
        if device == "cuda":
            take_own_gpu()
        everyone = world().all
        if data is None:
            sizes["data"] = max(everyone.size // prod(sizes.values()), 1)
        self.shape, self.device, self.rank, self.size = sizes, device, everyone.rank, everyone.size
        if prod(sizes.values()) != everyone.size:
            needed = prod(sizes.values())
            problem = f"a mesh of {self._sizes()} needs {needed} ranks, but the job has {self.size}"
            raise LumoraError(f"{problem}: start it with `mpiexec -n {needed}`")
        # Tensor ranks exchange the most, so they are neighbours, and share a machine if any do.
        places = np.unravel_index(self.rank, tuple(sizes.values()))
        self.coordinates = dict(zip(sizes, map(int, places), strict=True))
        self._axes = {x: Axis(x, sizes[x], self.coordinates[x]) for x in sizes}
        if any(x != sizes for x in world().gathered(sizes)):
            raise LumoraError("Mesh: every rank must give the same sizes")
        groups = {name: everyone.Split(self._line_along(name), self.rank) for name in sizes}
        self._link, self._threads = Collectives(world(), groups, device), world().threads()
        self._compiles_first = world().machine.Split(self.coordinates["pipeline"]).rank == 0
        self._name, self._lock = f"mesh {next(_numbers)}", threading.RLock()
        self._shards = WeakKeyDictionary[lm.State, Shard]()
        self._weights = WeakSet[Node]()

    def __repr__(self) -> str:
        return f"rank {self.rank} of {self._sizes()}"

    def agree(self, value: Any) -> Any:
        """The value that rank 0 gives."""
        return world().gathered(value if self.rank == 0 else None)[0]

    def usage(self) -> Usage:
        """What this rank holds for the programs that are alive, and what it has sent so far."""
        held = (x for x in self._shards.values() if x.is_here)
        states = sum(prod(x.shape) * x.dtype.itemsize for x in held)
        traffic = dict(self._link.sent), dict(self._link.messages)
        return Usage(sum(map(most_bytes, self._weights)), states, *traffic, world().waited)

    def keeps(self, label: tuple[Any, ...]) -> bool:
        """For `lm.compile`: whether a call with this label is a mark that matters here."""
        return label[0] == MARK and self.shape[label[1].mesh_axis] > 1

    def program(self, graph: Graph, sizes: Any, options: Any, build: Callable[..., Any]) -> Any:
        """For `lm.compile`: `build` makes a program for each rank's own device."""
        with self._lock:
            return MeshProgram(self, graph, sizes, options, build)

    def _sizes(self) -> str:
        return " x ".join(f"{self.shape[x]} {x}" for x in ("data", "tensor", "pipeline"))

    def _line_along(self, name: str) -> int:
        start = self.coordinates | {name: 0}
        return int(np.ravel_multi_index(tuple(start.values()), tuple(self.shape.values())))

    def _in_turns(self, compile_all: Callable[[], None]) -> None:
        """One rank of each stage on each machine goes first. The rest find its work cached."""
        for is_turn in (self._compiles_first, not self._compiles_first):
            world().as_one(compile_all if is_turn else lambda: None)
