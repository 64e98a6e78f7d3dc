"""The parts of a running service, put together."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from lumora.errors import LumoraError
from lumora.serve import database
from lumora.serve.catalog import Catalog
from lumora.serve.deployments import Deployments
from lumora.serve.fleet import Fleet
from lumora.serve.interface import Worker
from lumora.serve.keys import Keys
from lumora.serve.metrics import Metrics
from lumora.serve.process import ProcessWorker
from lumora.serve.refusals import RefusalError
from lumora.serve.settings import MOST_QUEUED_BYTES, MOST_UPLOADS, Settings
from lumora.serve.tuning import Tuning

if TYPE_CHECKING:
    from lumora.serve.cluster.workers import Cluster


class Allowance:
    """So much of something at a time, and a 429 for whoever asks for more."""

    def __init__(self, most: int, complaint: str) -> None:
        self._left, self._complaint = most, complaint

    def take(self, amount: int) -> None:
        if amount > self._left:
            raise RefusalError(429, f"{self._complaint}: try again shortly")
        self._left -= amount

    def give_back(self, amount: int) -> None:
        self._left += amount

    @contextmanager
    def taken(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = database.connect(settings.data)
        self._lock = FileLock(settings.data / "service.lock")
        try:
            self._lock.acquire(timeout=1)
        except Timeout:
            raise LumoraError(f"another server uses {settings.data}: choose --data") from None
        self.keys = Keys(self.database, settings.api_key, settings.admin_key)
        self._cluster: Cluster | None = None
        self.fleet = Fleet(settings.memory, settings.keep_alive)
        catalog = Catalog(self.database, settings.data)
        self.deployments = Deployments(settings, catalog, self.fleet, self._new_worker)
        self.tuning = Tuning(self.deployments, _searches(settings))
        self.metrics = Metrics(self.deployments)
        self.queued_bytes = Allowance(MOST_QUEUED_BYTES, "the queues hold too many bytes")
        self.uploads = Allowance(MOST_UPLOADS, f"{MOST_UPLOADS} uploads are under way")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._watch())]
        with closing(self.database):
            try:
                if self.settings.ray:
                    from lumora.serve.cluster.workers import Cluster

                    self._cluster = Cluster(self.settings)
                for source in self.settings.models:
                    await self.deployments.pin(source)
                tasks.append(asyncio.create_task(self.tuning.run()))
                yield
            finally:
                for task in tasks:
                    task.cancel()
                self.fleet.stop()
                if self._cluster:
                    self._cluster.close()
                self._lock.release()

    def _new_worker(self) -> Worker:
        return self._cluster.worker() if self._cluster else ProcessWorker()

    async def _watch(self) -> None:
        while True:
            self.fleet.inspect()
            await asyncio.sleep(0.25)


def _searches(settings: Settings) -> bool:
    if settings.ray:  # This machine's timings would say nothing of the replicas'.
        return False
    if settings.search is not None:
        return settings.search > 0
    return os.environ.get("LUMORA_SEARCH", "").strip() not in ("0", "0.0")
