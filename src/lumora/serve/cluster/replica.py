"""What runs on the cluster: a worker process in each replica, and a depot for each model."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from lumora.errors import LumoraError
from lumora.serve.fleet import load
from lumora.serve.interface import Call, Message, Spec, refusing
from lumora.serve.process import ProcessWorker
from lumora.serve.refusals import RefusalError
from lumora.storage import atomic_write, cache_entry, map_if_intact, seal

_REMEMBERED = 10_000


class Depot:
    """It has the model's file in pieces, and tells all replicas which requests are cancelled.

    Ray's own cancelling would end a request before it has said what it used.
    """

    def __init__(self, pieces: list[Any]) -> None:
        self._pieces, self._count, self._changed = pieces, 0, asyncio.Condition()
        self._cancelled = deque[int](maxlen=_REMEMBERED)

    async def pieces(self) -> list[Any]:
        return self._pieces

    async def cancel(self, number: int) -> None:
        async with self._changed:
            self._cancelled.append(number)
            self._count += 1
            self._changed.notify_all()

    async def cancelled_after(self, known: int) -> tuple[int, list[int]]:
        async with self._changed:
            await self._changed.wait_for(lambda: self._count > known)
            return self._count, list(self._cancelled)[known - self._count :]


class Replica:
    """`identity` names the file in this machine's cache, where a later replica finds it."""

    async def __init__(self, spec: Spec, identity: str, depot: Any) -> None:  # type: ignore[misc]
        self._spec, self._identity, self._depot = spec, identity, depot
        self._calls: dict[int, Call] = {}
        self._cancelled = deque[int](maxlen=_REMEMBERED)
        self._worker, self._starting = ProcessWorker(), asyncio.Lock()
        self._loaded = await self._start()
        self._listening = asyncio.create_task(self._listen())

    async def describe(self) -> dict[str, Any]:
        return self._loaded

    async def call(self, number: int, message: Message) -> AsyncIterator[Message]:
        async with self._starting:
            if not self._worker.is_alive:
                self._worker = ProcessWorker()
                self._loaded = await self._start()
        call = self._calls[number] = self._worker.call(message)
        try:
            if number in self._cancelled:
                call.cancel()
            while not (answer := await call.receive()).fields.get("last"):
                yield answer
            yield answer
        finally:
            self._calls.pop(number, call).cancel()

    async def _start(self) -> dict[str, Any]:
        try:
            source = await self._fetched() if self._spec.is_file else self._spec.source
            return {"description": await load(self._worker, self._spec._replace(source=source))}
        except (LumoraError, OSError) as error:
            self._worker.stop(f"could not start ({error})")
            return refusing(RefusalError(503, str(error)))

    async def _fetched(self) -> str:
        path = cache_entry("weights", self._identity, ".lumora")
        if await asyncio.to_thread(map_if_intact, path) is None:
            with atomic_write(path) as new, new.open("wb") as file:
                for piece in await self._depot.pieces.remote():
                    file.write(await piece)
            await asyncio.to_thread(seal, path)
        return str(path)

    async def _listen(self) -> None:
        known = 0
        while True:
            known, numbers = await self._depot.cancelled_after.remote(known)
            self._cancelled += numbers
            for number in filter(self._calls.__contains__, numbers):
                self._calls[number].cancel()
