"""This process among the ranks of its MPI job."""

import atexit
import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

from lumora.distributed.watch import Watch
from lumora.errors import LumoraError

T = TypeVar("T")
_SPIN_SECONDS, _MOST_SLEEP_SECONDS = 0.002, 0.001
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Of glibc's allocator.
# MPICH's launcher, Open MPI's and Slurm's.
_LOCAL_RANKS = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def require_mpi() -> None:
    if not find_spec("mpi4py"):
        raise LumoraError("a mesh needs MPI: pip install 'lumora[mpi]'")


def take_own_gpu() -> None:
    """Kernels run on the first GPU that is visible. A launcher may have chosen one already."""
    place = next((int(os.environ[x]) for x in _LOCAL_RANKS if x in os.environ), 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    choices = [str(place)] if visible is None else visible.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = choices[place % len(choices)]


def _keep_freed_memory() -> None:
    """Results pass between segments in new arrays, and fresh pages for those would each fault."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 32 << 20)
        tune(_M_TRIM_THRESHOLD, 2**31 - 1)


class World:
    def __init__(self) -> None:
        require_mpi()
        _keep_freed_memory()
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise LumoraError(f"cannot load MPI ({error}): pip install 'lumora[mpi]'") from error
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise LumoraError("this MPI has no MPI_THREAD_MULTIPLE, by which ranks are watched")
        self.mpi, self.all = MPI, MPI.COMM_WORLD.Dup()
        self.machine = self.all.Split_type(MPI.COMM_TYPE_SHARED)
        self.waited = 0.0
        self._watch = Watch(MPI.COMM_WORLD)
        atexit.register(self._watch.leave)

    def threads(self) -> int | None:
        """Ranks that may run on the same processors share them."""
        has_mask = hasattr(os, "sched_getaffinity")
        own = os.sched_getaffinity(0) if has_mask else set(range(os.cpu_count() or 1))
        sharers = sum(not own.isdisjoint(x) for x in self.machine.allgather(own))
        return max(len(own) // sharers, 1) if sharers > 1 else None

    @contextmanager
    def together(self) -> Iterator[None]:
        """A call that every rank must make."""
        self._watch.begun += 1
        yield
        self._watch.done += 1

    def wait(self, requests: Sequence[Any]) -> None:
        """MPI's own wait would keep the core from the rank that is being waited for."""
        start = time.perf_counter()
        while not self.mpi.Request.Testall(requests):
            if (seconds := time.perf_counter() - start) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(seconds / 100, _MOST_SLEEP_SECONDS))
        self.waited += time.perf_counter() - start

    def gathered(self, value: T) -> list[T]:
        """Every rank's value."""
        with self.together():
            self.wait([self.all.Ibarrier()])
            return self.all.allgather(value)

    def as_one(self, action: Callable[[], T]) -> T:
        """Do it on each rank. If it fails on any, it fails on all, and so they stay in step."""
        results, failure = list[T](), None
        try:
            results.append(action())
        except (LumoraError, OSError) as error:
            failure = error
        if failures := [x for x in self.gathered(failure) if x]:
            raise failure or failures[0]
        return results[0]


world = cache(World)
