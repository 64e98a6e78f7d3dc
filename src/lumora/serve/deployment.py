"""One live version of a model: admission control for its requests, and its on-demand worker."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from lumora.errors import LumoraError
from lumora.serve.catalog import StoredVersion
from lumora.serve.errors import ApiError, log, without_paths
from lumora.serve.protocol import Worker, WorkerSpec
from lumora.serve.settings import ServerSettings
from lumora.serve.worker_pool import WorkerPool

_MAX_BACKOFF_SECONDS = 30.0  # Between attempts to start a worker that keeps failing.
_DRAIN_POLL_SECONDS = 0.02
_SMOOTHING = 0.1  # The weight of the latest request in the moving average of execution times.


@dataclass(eq=False)
class Deployment:
    spec: WorkerSpec
    metadata: dict[str, Any]  # What a worker reported: see `lumora.serve.worker.loading`.
    stored: StoredVersion | None  # None for a model that was named on the command line.
    _settings: ServerSettings
    _pool: WorkerPool
    in_flight: int = 0  # Requests that have been admitted and not yet answered.
    worker_starts: int = 0
    error: str | None = None  # Why the latest attempt to start a worker failed.
    gauges: dict[str, int] = field(default_factory=dict)  # The worker's KV cache statistics.
    _worker: Worker | None = None
    _starting: asyncio.Task[None] | None = None
    _last_used: float = 0.0
    _average_seconds: float = 0.0
    _backoff_seconds: float = 0.0
    _next_start_time: float = 0.0

    @property
    def state(self) -> str:
        if self._starting:
            return "starting"
        if self._worker and self._worker.is_alive:
            return "running"
        return "failed" if self.error else "idle"

    @property
    def replicas(self) -> int:
        return self._worker.replicas if self._worker and self.state == "running" else 0

    @property
    def memory_bytes(self) -> int:
        return self._worker.memory_bytes() if self._worker else 0

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Take a place in the queue, unless it is full or the wait is over half the deadline."""
        waiting = max(self.in_flight - self.metadata.get("at_once", 0), 0)
        wait = waiting * self._average_seconds
        if self.in_flight >= self._settings.max_queue or wait > self._settings.deadline / 2:
            message = f"the queue of {self.spec.name} is full: try again shortly"
            raise ApiError(429, message, retry_after=wait)
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._last_used = time.monotonic()

    def record_execution_time(self, seconds: float) -> None:
        weight = _SMOOTHING if self._average_seconds else 1
        self._average_seconds += weight * (seconds - self._average_seconds)

    async def running_worker(self, timeout: float | None = None) -> Worker:
        """Return the worker, after starting one if there is none."""
        if self.state in ("idle", "failed"):
            if (backoff := self._next_start_time - time.monotonic()) > 0:
                raise ApiError(503, str(self.error), retry_after=backoff)
            self._starting = asyncio.create_task(self._start_worker())
            # If every waiter has left by the time it fails, asyncio would log the exception.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        if self._starting:
            try:
                await asyncio.wait_for(asyncio.shield(self._starting), timeout)
            except TimeoutError:
                raise ApiError(503, f"{self.spec.name} is still starting", retry_after=5) from None
        assert self._worker
        return self._worker

    async def warm_up(self) -> None:
        """Start the worker ahead of any request. If that fails, the first request tries again."""
        with suppress(ApiError), self.admit():
            await self.running_worker()

    async def drain(self) -> None:
        """Stop the worker once every admitted request has been answered."""
        while self._idle_since() is None:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        if self._worker:
            self._worker.stop("was replaced")

    def _idle_since(self) -> float | None:
        return None if self.in_flight or self._starting else self._last_used

    async def _start_worker(self) -> None:
        try:
            worker = self._pool.new_worker()
            self._worker = await self._pool.add(worker, self.metadata["memory"], self._idle_since)
            await self._load_model(worker)
        finally:
            self._starting, self._last_used = None, time.monotonic()

    async def _load_model(self, worker: Worker) -> None:
        self.worker_starts += 1
        self.gauges = {}
        try:
            self.metadata = await worker.load(self.spec._replace(memory=self.metadata["memory"]))
        except (LumoraError, OSError) as error:
            worker.stop("could not start")
            log.warning("%s cannot start: %s", self.spec.name, error)
            # Any caller gets this, and should not see the server's paths.
            self.error = f"{self.spec.name} cannot start: {without_paths(str(error))}"
            # The first failure may be chance, so the waits are 0, 1, 3, 7... seconds.
            backoff = self._backoff_seconds
            self._next_start_time = time.monotonic() + backoff
            self._backoff_seconds = min(2 * backoff + 1, _MAX_BACKOFF_SECONDS)
            raise ApiError(503, self.error, retry_after=backoff) from error
        self.error, self._backoff_seconds = None, 0.0
        if reason := self.metadata.get("batch_refusal"):
            log.warning("%s runs each request alone, since %s", self.spec.name, reason)
        if worker.is_local:
            worker.reserved_bytes = max(worker.reserved_bytes, self.metadata["memory"])
