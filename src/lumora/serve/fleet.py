"""All workers together, held to the memory budget."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lumora.serve.interface import Spec, Worker
from lumora.serve.process import ProcessWorker
from lumora.serve.refusals import RefusalError
from lumora.serve.settings import MIB, MOST_START_SECONDS

_WAIT_SECONDS = 5.0


@dataclass
class Member:
    """`reserved` is what it was expected to need, with its weights."""

    worker: Worker
    reserved: int
    idle_since: Callable[[], float | None]

    @property
    def memory(self) -> int:
        is_here = self.worker.is_alive and self.worker.is_local
        return max(self.reserved, self.worker.memory()) if is_here else 0


class Fleet:
    def __init__(self, budget: int, keep_alive: float) -> None:
        self.budget, self._keep_alive = budget, keep_alive
        self._members: list[Member] = []

    @property
    def used(self) -> int:
        return sum(x.memory for x in self._members)

    def check_fits(self, needed: int) -> None:
        if needed > self.budget:
            raise RefusalError(
                413,
                f"the model needs {needed // MIB:,} MiB, and the service's budget is "
                f"{self.budget // MIB:,} MiB: give `lumora serve` more --memory",
            )

    async def enlist(
        self, worker: Worker, needed: int, idle_since: Callable[[], float | None] = lambda: None
    ) -> Member:
        """Make room for a worker that is about to load, by stopping idle ones."""
        self.check_fits(needed := needed * worker.is_local)
        end = time.monotonic() + _WAIT_SECONDS
        while not self._make_room(needed):
            if time.monotonic() > end:
                raise RefusalError(429, "busy deployments hold all of the memory budget", retry=5)
            await asyncio.sleep(0.01)
        self._members.append(member := Member(worker, needed, idle_since))
        return member

    async def rehearse(self, spec: Spec, needed: int) -> dict[str, Any]:
        """Load a model once, for its description and for what that leaves in its cache."""
        worker = ProcessWorker()
        try:
            await self.enlist(worker, needed)
            return await load(worker, spec._replace(is_rehearsal=True))
        finally:
            worker.stop("has done its work")

    def inspect(self) -> None:
        """Stop the workers that have been idle for long enough, and any that break the budget."""
        self._members = [x for x in self._members if x.worker.is_alive]
        for since, member in self._idle():
            if time.monotonic() - since >= self._keep_alive:
                member.worker.stop("was idle")
        if not self._make_room(0):
            greediest = max(self._members, key=lambda x: x.memory - x.reserved)
            greediest.worker.stop(f"was stopped at the budget of {self.budget // MIB:,} MiB")

    def stop(self) -> None:
        for member in self._members:
            member.worker.stop("was stopped with the server")

    def _idle(self) -> list[tuple[float, Member]]:
        times = ((x.idle_since(), x) for x in self._members if x.worker.is_alive)
        return sorted(((since, x) for since, x in times if since is not None), key=lambda x: x[0])

    def _make_room(self, needed: int) -> bool:
        for _, member in self._idle():
            if self.used + needed <= self.budget:
                break
            member.worker.stop("made room for another")
        return self.used + needed <= self.budget


async def load(worker: Worker, spec: Spec) -> dict[str, Any]:
    try:
        async with asyncio.timeout(MOST_START_SECONDS):
            return await worker.load(spec)
    except TimeoutError:
        raise RefusalError(504, f"compiling took over {MOST_START_SECONDS:.0f} s") from None
