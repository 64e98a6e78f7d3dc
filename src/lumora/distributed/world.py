"""This process as a rank of its MPI job: starting MPI, waiting, and keeping the ranks in step."""

import atexit
import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from lumora.distributed.watchdog import Watchdog
from lumora.errors import LumoraError

T = TypeVar("T")
_SPIN_SECONDS = 0.002  # Most messages arrive within this, and a sleep would add to their latency.
_MAX_SLEEP_SECONDS = 0.001  # This bounds the delay that sleeping adds to a longer wait.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Parameters of glibc's `mallopt`.
# A rank's number on its own machine, as MPICH's launcher, Open MPI's and Slurm set it.
_LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def select_local_gpu() -> None:
    """Make only this rank's GPU visible, as kernels use the first. A launcher may have done so."""
    local_rank = next((int(os.environ[x]) for x in _LOCAL_RANK_VARIABLES if x in os.environ), 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    choices = [str(local_rank)] if visible is None else visible.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = choices[local_rank % len(choices)]


def _keep_freed_memory() -> None:
    """Stop malloc from returning memory: each segment's new arrays would then cause page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)  # The largest C int, so that it never trims.


class MPIWorld:
    """`all` is the communicator of the whole job, and `machine` that of the ranks on this host."""

    def __init__(self) -> None:
        _keep_freed_memory()
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise LumoraError(f"cannot load MPI ({error}): pip install mpi4py mpich") from error
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise LumoraError("this MPI lacks MPI_THREAD_MULTIPLE, which the watchdog needs")
        self.mpi, self.all = MPI, MPI.COMM_WORLD.Dup()
        self.machine = self.all.Split_type(MPI.COMM_TYPE_SHARED)
        self.waited = 0.0  # Seconds.
        self._watchdog = Watchdog(MPI.COMM_WORLD)
        atexit.register(self._watchdog.close)

    def threads(self) -> int | None:
        """This rank's share of the CPUs, or None if no other rank may run on them."""
        has_mask = hasattr(os, "sched_getaffinity")
        own = os.sched_getaffinity(0) if has_mask else set(range(os.cpu_count() or 1))
        sharers = sum(not own.isdisjoint(x) for x in self.machine.allgather(own))
        return max(len(own) // sharers, 1) if sharers > 1 else None

    @contextmanager
    def collective_call(self) -> Iterator[None]:
        """Marks a call that every rank must make, so that the watchdog notices one that exits."""
        self._watchdog.calls_started += 1
        yield
        self._watchdog.calls_finished += 1

    def wait(self, requests: Sequence[Any]) -> None:
        """Spin briefly, then sleep. MPI's own wait spins, and may starve the rank it waits for."""
        start = time.perf_counter()
        while not self.mpi.Request.Testall(requests):
            seconds = time.perf_counter() - start
            if seconds < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(seconds / 100, _MAX_SLEEP_SECONDS))
        self.waited += time.perf_counter() - start

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value."""
        with self.collective_call():
            self.wait([self.all.Ibarrier()])
            return self.all.allgather(value)

    def run_on_all(self, action: Callable[[], T]) -> T:
        """Run `action` on each rank. If it fails on any, all of them raise, and so stay in step."""
        results, failure = list[T](), None
        try:
            results.append(action())
        except (LumoraError, OSError) as error:
            failure = error
        if failures := [x for x in self.all_gather(failure) if x]:
            raise failure or failures[0]
        return results[0]


world = cache(MPIWorld)
