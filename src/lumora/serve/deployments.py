"""The names that the service answers to, and each change of what stands behind one."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.serve.catalog import FILE, PLAIN_CACHE, TUNED_CACHE, Catalog, Version
from lumora.serve.fleet import Fleet
from lumora.serve.interface import Spec, Worker
from lumora.serve.refusals import RefusalError
from lumora.serve.runner import Runner
from lumora.serve.settings import KEPT_VERSIONS, MOST_DEPLOYMENTS, Settings, check_name
from lumora.storage import digest

_log = logging.getLogger("lumora.serve")
_ABSENT = "none"  # The revision of a name that has no deployment.


@dataclass
class Deployment:
    """One that was named on the command line has no stored version."""

    runner: Runner
    version: Version | None


class Deployments:
    def __init__(
        self, settings: Settings, catalog: Catalog, fleet: Fleet, new_worker: Callable[[], Worker]
    ) -> None:
        self.catalog, self._settings, self._fleet = catalog, settings, fleet
        self._new_worker = new_worker
        self.by_name = {x.name: self._deployment(x) for x in catalog.live()}
        self._compiling, self._changing = asyncio.Lock(), asyncio.Lock()
        self._retiring: set[asyncio.Task[None]] = set()

    def __getitem__(self, name: str) -> Deployment:
        if name not in self.by_name:
            known = ", ".join(list(self.by_name)[:10]) or "none: use `lumora deploy`"
            message = f"there is no model {name[:80]!r} (there are: {known})"
            raise RefusalError(404, message, param="model", code="model_not_found")
        return self.by_name[name]

    async def pin(self, source: str) -> None:
        """Serve a model from where it lies. It is compiled now, as any other command would."""
        path = Path(source).expanduser()
        name = (path.stem if path.is_file() else path.resolve().name) if path.exists() else source
        if name in self.by_name:
            raise LumoraError(f"two models would be named {name!r}: rename or delete one")
        spec = self._spec(name, 1, source, None)._replace(
            is_file=path.suffix == ".lumora",
            search=self._settings.search,
            options=self._settings.model_options,
        )
        runner = self._runner(spec, await self._rehearse(spec))
        self._fleet.check_fits(runner.description["memory"])
        self.by_name[name] = Deployment(runner, None)
        await self._warm(runner)

    def check_room_for(self, name: str) -> None:
        if name in self.by_name:
            self._stored(name)
        elif check_name(name) and len(self.by_name) >= MOST_DEPLOYMENTS:
            raise RefusalError(409, f"there are {MOST_DEPLOYMENTS} deployments: delete one")

    def revision(self, name: str) -> str:
        """A token that changes with the live version, the kept ones, or the order of rollbacks."""
        if name not in self.by_name:
            return _ABSENT
        live = self.by_name[name].version
        groups = [live] if live else [], self.catalog.versions(name), self.catalog.history(name)
        # Version numbers start again after a delete, whereas a folder's name is never reused.
        return digest([[x.folder.name for x in group] for group in groups])

    def check_revision(self, name: str, expected: str | None) -> None:
        """Refuse a change that was asked for on the strength of an outdated listing."""
        if expected is None or expected == self.revision(name):
            return
        if found := self.by_name.get(name):
            news = f"has changed meanwhile, and is at version {found.runner.spec.version}"
        else:
            news = "has been deleted meanwhile"
        raise RefusalError(409, f"{name[:80]} {news}: this request did nothing")

    async def deploy(self, name: str, folder: Path, if_revision: str | None = None) -> None:
        """Verify and compile an uploaded file in a worker, store it, and switch to it."""
        file = folder / FILE
        async with self._compiling:
            try:
                spec = self._spec(name, 0, str(file), folder / PLAIN_CACHE)
                description = await self._rehearse(spec)
            except RefusalError as error:
                message = str(error).replace(str(file), "the uploaded file")
                raise RefusalError(error.status, message) from error
        self._fleet.check_fits(description["memory"])
        async with self._changing:
            self.check_revision(name, if_revision)
            version = self.catalog.add(name, folder, description)
            await self._switch(version, forget=self._surplus(version))

    async def roll_back(self, name: str, if_revision: str | None = None) -> None:
        """Return to the version that was live before this one."""
        async with self._changing:
            self.check_revision(name, if_revision)
            live = self._stored(name)
            if not (history := self.catalog.history(name)):
                problem = f"{name} keeps no version that was live before {live.number}"
                raise RefusalError(409, f"{problem}: activate one by number ({self._kept(name)})")
            self._fleet.check_fits(history[0].description["memory"])
            self.catalog.roll_back_to(history[0])
            await self._switch(history[0])

    async def activate(self, name: str, number: int, if_revision: str | None = None) -> None:
        """Make any kept version live."""
        async with self._changing:
            self.check_revision(name, if_revision)
            if self._stored(name).number == number:
                return
            version = next((x for x in self.catalog.versions(name) if x.number == number), None)
            if version is None:
                raise RefusalError(404, f"{name} has no version {number} ({self._kept(name)})")
            self._fleet.check_fits(version.description["memory"])
            self.catalog.activate(version)
            await self._switch(version)

    async def delete(self, name: str, if_revision: str | None = None) -> None:
        async with self._changing:
            self.check_revision(name, if_revision)
            self._stored(name)
            self.catalog.forget(versions := self.catalog.versions(name))
            self._retire(self.by_name.pop(name), versions)

    async def search(self, version: Version) -> None:
        spec = self._spec(version.name, 0, str(version.folder / FILE), version.folder / TUNED_CACHE)
        spec = spec._replace(search=self._settings.search)
        await self._fleet.rehearse(spec, version.description["memory"])

    async def use_tuned(self, version: Version) -> None:
        async with self._changing:
            if (live := self.by_name.get(version.name)) and live.version == version:
                await self._switch(self.catalog.note_tuned(version))

    async def _rehearse(self, spec: Spec) -> dict[str, Any]:
        """For a cluster, this machine only verifies the model: it may lack the replicas' device."""
        here = spec._replace(device="cpu", search=0) if self._settings.ray else spec
        return await self._fleet.rehearse(here, 0)

    def _stored(self, name: str) -> Version:
        if (version := self[name].version) is None:
            raise RefusalError(409, f"{name} was named when the server started, and cannot change")
        return version

    def _kept(self, name: str) -> str:
        return f"it keeps: {', '.join(str(x.number) for x in self.catalog.versions(name))}"

    def _surplus(self, uploaded: Version) -> list[Version]:
        """The oldest versions beyond the limit, sparing the one that a rollback would need."""
        versions = self.catalog.versions(uploaded.name)
        needed = [uploaded, *self.catalog.history(uploaded.name)[:1]]
        excess = max(len(versions) - KEPT_VERSIONS, 0)
        return [x for x in versions if x not in needed][:excess]

    async def _switch(self, version: Version, forget: Iterable[Version] = ()) -> None:
        """The old worker answers until the new one is ready, and then finishes what it has."""
        new = self._deployment(version)
        if (old := self.by_name.get(version.name)) and old.runner.state == "running":
            await self._warm(new.runner)
        old, self.by_name[version.name] = self.by_name.get(version.name), new
        _log.info(f"{version.name} is at version {version.number}{', tuned' * version.is_tuned}")
        if old:
            self.catalog.forget(forget := list(forget))
            self._retire(old, forget, version.folder / PLAIN_CACHE if version.is_tuned else None)

    async def _warm(self, runner: Runner) -> None:
        with suppress(RefusalError), runner.held():  # Its first request will try again.
            await runner.worker()

    def _retire(self, old: Deployment, gone: list[Version], cache: Path | None = None) -> None:
        async def retire() -> None:
            await old.runner.retire()
            for version in gone:
                self.catalog.remove_if_unused(version.folder)
            if cache:
                shutil.rmtree(cache, ignore_errors=True)

        self._retiring.add(task := asyncio.create_task(retire()))
        task.add_done_callback(self._retiring.discard)

    def _deployment(self, version: Version) -> Deployment:
        cache = version.folder / (TUNED_CACHE if version.is_tuned else PLAIN_CACHE)
        spec = self._spec(version.name, version.number, str(version.folder / FILE), cache)
        return Deployment(self._runner(spec, version.description), version)

    def _runner(self, spec: Spec, description: dict[str, Any]) -> Runner:
        return Runner(spec, description, self._settings, self._fleet, self._new_worker)

    def _spec(self, name: str, number: int, source: str, cache: Path | None) -> Spec:
        chosen = self._settings
        machine = chosen.device, chosen.threads, chosen.most_batch
        # A file was exported with its own context and its own weights.
        options = {k: x for k, x in chosen.model_options.items() if k == "cache_tokens"}
        return Spec(name, number, source, True, str(cache) if cache else None, 0, *machine, options)
