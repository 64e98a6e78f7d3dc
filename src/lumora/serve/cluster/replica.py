"""The actors that run on the Ray cluster: a model's replicas, and one coordinator for them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from lumora.errors import LumoraError
from lumora.serve.errors import ApiError
from lumora.serve.local_worker import LocalWorker
from lumora.serve.protocol import PendingRequest, WorkerMessage, WorkerSpec
from lumora.storage import atomic_write, cache_entry, map_if_intact, seal

# A cancellation can reach a replica before its request does, so this many are remembered.
_MAX_CANCELLATIONS = 10_000


class ReplicaCoordinator:
    """Holds the model file for the replicas, and broadcasts cancellations to them.

    Ray's own cancellation would end a request before it has reported its usage.
    """

    def __init__(self, pieces: list[Any]) -> None:
        self._pieces, self._total, self._changed = pieces, 0, asyncio.Condition()
        self._cancelled = deque[int](maxlen=_MAX_CANCELLATIONS)

    async def pieces(self) -> list[Any]:
        """References to the consecutive pieces of the file, in Ray's object store."""
        return self._pieces

    async def cancel(self, request_id: int) -> None:
        async with self._changed:
            self._cancelled.append(request_id)
            self._total += 1
            self._changed.notify_all()

    async def new_cancellations(self, seen: int) -> tuple[int, list[int]]:
        """Wait for more than `seen` cancellations. Return their total, and the new request ids."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._total > seen)
            return self._total, list(self._cancelled)[seen - self._total :]


class Replica:
    """Runs one local worker. `identity` is the model file's key in this machine's cache."""

    async def __init__(self, spec: WorkerSpec, identity: str, coordinator: Any) -> None:  # type: ignore[misc]
        self._spec, self._identity, self._coordinator = spec, identity, coordinator
        self._pending: dict[int, PendingRequest] = {}
        self._cancelled = deque[int](maxlen=_MAX_CANCELLATIONS)
        self._start_lock = asyncio.Lock()
        await self._start_worker()
        self._cancellation_task = asyncio.create_task(self._follow_cancellations())

    async def load_result(self) -> WorkerMessage:
        return self._load_result

    async def call(self, request_id: int, message: WorkerMessage) -> AsyncIterator[WorkerMessage]:
        async with self._start_lock:
            if not self._worker.is_alive:
                await self._start_worker()
        pending = self._pending[request_id] = self._worker.submit(message)
        try:
            if request_id in self._cancelled:
                pending.cancel()
            while not (reply := await pending.receive()).is_last:
                yield reply
            yield reply
        finally:
            self._pending.pop(request_id, pending).cancel()

    async def _start_worker(self) -> None:
        self._worker = LocalWorker()
        try:
            source = await self._fetch_model() if self._spec.is_exported else self._spec.source
            metadata = await self._worker.load(self._spec._replace(source=source))
            self._load_result = WorkerMessage({"metadata": metadata})
        except (LumoraError, OSError) as error:
            self._worker.stop(f"could not start ({error})")
            self._load_result = WorkerMessage.failure(ApiError(503, str(error)))

    async def _fetch_model(self) -> str:
        """Download the model file, unless this machine has an intact copy, and return its path."""
        path = cache_entry("weights", self._identity, ".lumora")
        if await asyncio.to_thread(map_if_intact, path) is None:
            with atomic_write(path) as temporary, temporary.open("wb") as file:
                for piece in await self._coordinator.pieces.remote():
                    file.write(await piece)
            await asyncio.to_thread(seal, path)
        return str(path)

    async def _follow_cancellations(self) -> None:
        seen = 0
        while True:
            seen, request_ids = await self._coordinator.new_cancellations.remote(seen)
            self._cancelled += request_ids
            for request_id in self._pending.keys() & request_ids:
                self._pending[request_id].cancel()
