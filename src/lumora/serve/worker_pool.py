"""Keeps all workers within the memory budget, and stops those that have been idle too long."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import lumora as lm
from lumora.serve.errors import ApiError
from lumora.serve.limits import MIB
from lumora.serve.local_worker import LocalWorker
from lumora.serve.protocol import Worker, WorkerSpec

IdleSince = Callable[[], float | None]  # Gives the time at which a worker became idle, if it is.
_MAX_WAIT_SECONDS = 5.0  # For a busy worker to become idle and give up its memory.
_MONITOR_INTERVAL_SECONDS = 0.25


def default_budget() -> int:
    """Three quarters of the machine's memory, or of the container's."""
    total = lm.device_memory("cpu")
    assert total is not None  # Only an accelerator may fail to report it.
    return total * 3 // 4


class WorkerPool:
    def __init__(self, budget: int, keep_alive: float) -> None:
        self.budget, self._keep_alive = budget, keep_alive
        # With `--ray`, the service replaces this factory.
        self.new_worker: Callable[[], Worker] = lambda: LocalWorker(budget)
        self._workers: dict[Worker, IdleSince] = {}

    @property
    def used_bytes(self) -> int:
        return sum(worker.memory_bytes() for worker in self._workers)

    def check_fits(self, model_bytes: int) -> None:
        if model_bytes > self.budget:
            raise ApiError(
                413,
                f"the model needs {model_bytes // MIB:,} MiB, and the server's budget is "
                f"{self.budget // MIB:,} MiB: give `lumora serve` more --memory",
            )

    async def add(self, worker: Worker, model_bytes: int, idle_since: IdleSince) -> Worker:
        """Reserve memory for a worker that is about to load, evicting idle workers if needed."""
        worker.reserved_bytes = model_bytes if worker.is_local else 0
        self.check_fits(worker.reserved_bytes)
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while not self._make_room(worker.reserved_bytes):
            if time.monotonic() > deadline:
                raise ApiError(429, "busy workers are using all of the memory", retry_after=5)
            await asyncio.sleep(0.01)
        self._workers[worker] = idle_since
        return worker

    async def precompile(self, spec: WorkerSpec) -> dict[str, Any]:
        """Load a model in a temporary worker, which fills its cache, and return its metadata."""
        worker = await self.add(LocalWorker(self.budget), spec.memory, lambda: None)
        try:
            return await worker.load(spec._replace(precompile=True))
        finally:
            worker.stop("has finished compiling")

    async def monitor(self) -> None:
        """Keep stopping the workers that pass their keep-alive time, or that exceed the budget."""
        while True:
            self._workers = {w: since for w, since in self._workers.items() if w.is_alive}
            for worker, since in self._idle_workers():
                if time.monotonic() - since >= self._keep_alive:
                    worker.stop("was idle")
            if not self._make_room(0):
                worst = max(self._workers, key=lambda w: w.memory_bytes() - w.reserved_bytes)
                worst.stop(f"exceeded the memory budget of {self.budget // MIB:,} MiB")
            await asyncio.sleep(_MONITOR_INTERVAL_SECONDS)

    def stop_all(self) -> None:
        for worker in self._workers:
            worker.stop("was stopped with the server")

    def _idle_workers(self) -> list[tuple[Worker, float]]:
        """Each idle worker with the time at which it became idle, least recently used first."""
        times = [(w, idle_since()) for w, idle_since in self._workers.items() if w.is_alive]
        return sorted(((w, t) for w, t in times if t is not None), key=lambda pair: pair[1])

    def _make_room(self, needed_bytes: int) -> bool:
        """Evict idle workers until that many more bytes fit, and return whether they do."""
        for worker, _ in self._idle_workers():
            if self.used_bytes + needed_bytes <= self.budget:
                break
            worker.stop("was evicted to make room for another")
        return self.used_bytes + needed_bytes <= self.budget
