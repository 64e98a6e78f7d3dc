"""Searching for faster kernels while nobody is calling."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumora.errors import LumoraError
from lumora.serve.catalog import Version
from lumora.serve.deployments import Deployment, Deployments

_log = logging.getLogger("lumora.serve")
QUIET_SECONDS = 2.0


class Tuning:
    """A request ends the search, whose timings it would spoil. The next goes on from there."""

    def __init__(self, deployments: Deployments, is_on: bool) -> None:
        self._deployments, self._is_on = deployments, is_on
        self._active, self._quiet_since = 0, time.monotonic()
        self._failed: set[Path] = set()
        self._search: tuple[Version, asyncio.Task[None]] | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._active += 1
        if self._search:
            self._search[1].cancel()
        try:
            yield
        finally:
            self._active, self._quiet_since = self._active - 1, time.monotonic()

    def state(self, deployment: Deployment) -> str:
        version = deployment.version
        if version and version.is_tuned:
            return "done"
        if not (version and self._is_on):
            return "off"
        if version.folder in self._failed:
            return "failed"
        return "running" if self._search and self._search[0] == version else "waiting"

    async def run(self) -> None:
        while self._is_on:
            await asyncio.sleep(0.25)
            if not self._active and time.monotonic() - self._quiet_since > QUIET_SECONDS:
                waiting = (x for x in self._deployments.by_name.values() if x.version)
                found = next((x for x in waiting if self.state(x) == "waiting"), None)
                if found and found.version:
                    await self._tune(found.version)

    async def _tune(self, version: Version) -> None:
        search = asyncio.create_task(self._deployments.search(version))
        self._search = version, search
        try:
            await asyncio.wait([search])
            if not search.cancelled():
                search.result()
                await self._deployments.use_tuned(version)
        except (LumoraError, OSError) as error:
            _log.warning(f"{version.name} stays as it is, since tuning failed: {error}")
            self._failed.add(version.folder)
        finally:
            search.cancel()
            self._search = None
