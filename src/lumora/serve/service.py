"""Creates the parts of a server from its settings, and starts and stops their background tasks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from filelock import FileLock, Timeout

from lumora.errors import LumoraError
from lumora.serve import database
from lumora.serve.catalog import Catalog
from lumora.serve.errors import ApiError
from lumora.serve.keys import KeyStore
from lumora.serve.limits import MAX_CONCURRENT_UPLOADS, MAX_QUEUED_BYTES
from lumora.serve.manager import DeploymentManager
from lumora.serve.metrics import ServerMetrics
from lumora.serve.settings import ServerSettings, parse_size
from lumora.serve.tuning import BackgroundTuner
from lumora.serve.worker_pool import WorkerPool, default_budget


class Quota:
    """A limit on how much of a resource is in use at once. A request that exceeds it gets a 429."""

    def __init__(self, limit: int, message: str) -> None:
        self._available, self._message = limit, message

    def acquire(self, amount: int) -> None:
        if amount > self._available:
            raise ApiError(429, f"{self._message}: try again shortly")
        self._available -= amount

    def release(self, amount: int) -> None:
        self._available += amount


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, folder = settings, database.data_folder(settings.data)
        self.max_upload_bytes = parse_size("--max-upload", settings.max_upload)
        memory = settings.memory
        budget = default_budget() if memory is None else parse_size("--memory", memory)
        self.database = database.connect(folder)
        self._lock = FileLock(folder / "service.lock")
        try:
            self._lock.acquire(timeout=1)
        except Timeout:
            raise LumoraError(f"another server is using {folder}: choose another --data") from None
        self.keys = KeyStore(self.database, settings.api_key, settings.admin_key)
        self.pool = WorkerPool(budget, settings.keep_alive)
        self.deployments = DeploymentManager(settings, Catalog(self.database, folder), self.pool)
        self.tuner = BackgroundTuner(self.deployments, settings)
        self.metrics = ServerMetrics(self.deployments)
        self.queued_bytes = Quota(MAX_QUEUED_BYTES, "the queued requests take too much memory")
        self.uploads = Quota(MAX_CONCURRENT_UPLOADS, "too many uploads are in progress")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load the command line's models and run the background tasks. Stop all workers after."""
        with closing(self.database), ExitStack() as cleanup:
            cleanup.callback(self._lock.release)
            if self.settings.ray:
                from lumora.serve.cluster.ray_worker import RayCluster, RayWorker

                cluster = cleanup.enter_context(closing(RayCluster(self.settings)))
                self.pool.new_worker = lambda: RayWorker(cluster)
            cleanup.callback(self.pool.stop_all)
            cleanup.callback(asyncio.create_task(self.pool.monitor()).cancel)
            for source in self.settings.models or []:
                await self.deployments.pin(source)
            cleanup.callback(asyncio.create_task(self.tuner.run()).cancel)
            yield
