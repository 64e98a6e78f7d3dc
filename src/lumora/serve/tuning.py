"""Autotunes deployments in the background, while the server has no requests.

A request would disturb the measurements, so it cancels the search. The next search resumes from
the tuning records.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumora.errors import LumoraError
from lumora.serve.catalog import StoredVersion
from lumora.serve.errors import log
from lumora.serve.manager import DeploymentManager
from lumora.serve.settings import ServerSettings

_QUIET_SECONDS = 2.0  # A shorter gap between requests is not worth starting a worker for.
_POLL_SECONDS = 0.25


class BackgroundTuner:
    def __init__(self, deployments: DeploymentManager, settings: ServerSettings) -> None:
        self._deployments, self._is_enabled = deployments, settings.tunes_when_idle
        self._pauses, self._quiet_since = 0, time.monotonic()
        self._failed_folders: set[Path] = set()
        self._searches: dict[Path, asyncio.Task[None]] = {}  # At most one, by its version's folder.

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        for search in self._searches.values():
            search.cancel()
        try:
            yield
        finally:
            self._pauses -= 1
            self._quiet_since = time.monotonic()

    def state(self, version: StoredVersion | None) -> str:
        if version and version.is_tuned:
            return "done"
        if not (version and self._is_enabled):
            return "off"
        if version.folder in self._failed_folders:
            return "failed"
        return "running" if version.folder in self._searches else "waiting"

    async def run(self) -> None:
        while self._is_enabled:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._pauses and time.monotonic() - self._quiet_since > _QUIET_SECONDS:
                live = [deployment.stored for deployment in self._deployments.by_name.values()]
                if waiting := [v for v in live if v and self.state(v) == "waiting"]:
                    await self._tune(waiting[0])

    async def _tune(self, version: StoredVersion) -> None:
        search = asyncio.create_task(self._deployments.autotune(version))
        self._searches[version.folder] = search
        try:
            await asyncio.wait([search])
            if not search.cancelled():
                search.result()
                await self._deployments.switch_to_tuned(version)
        except (LumoraError, OSError) as error:
            log.warning(f"{version.name} keeps its untuned kernels, since tuning failed: {error}")
            self._failed_folders.add(version.folder)
        finally:
            self._searches.pop(version.folder).cancel()
