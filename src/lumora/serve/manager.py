"""Maps each model name to its live deployment, and carries out uploads, rollbacks and deletes."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.serve.catalog import MODEL_FILE, PLAIN_CACHE, TUNED_CACHE, Catalog, StoredVersion
from lumora.serve.deployment import Deployment
from lumora.serve.errors import ApiError, log
from lumora.serve.limits import MAX_DEPLOYMENTS, MAX_KEPT_VERSIONS, check_deployment_name
from lumora.serve.protocol import WorkerSpec
from lumora.serve.settings import ServerSettings
from lumora.serve.worker_pool import WorkerPool
from lumora.storage import digest


class DeploymentManager:
    def __init__(self, settings: ServerSettings, catalog: Catalog, pool: WorkerPool) -> None:
        self.catalog, self._settings, self._pool = catalog, settings, pool
        self.by_name = {stored.name: self._deployment(stored) for stored in catalog.live()}
        self._compile_lock, self._change_lock = asyncio.Lock(), asyncio.Lock()
        self._draining: set[asyncio.Task[None]] = set()

    def __getitem__(self, name: str) -> Deployment:
        if name not in self.by_name:
            known = ", ".join(list(self.by_name)[:10]) or "none: use `lumora deploy`"
            message = f"there is no model {name[:80]!r} (available: {known})"
            raise ApiError(404, message, param="model", code="model_not_found")
        return self.by_name[name]

    async def pin(self, source: str) -> None:
        """Compile and serve a model from the command line. It is read in place, and not stored."""
        path, name = Path(source).expanduser(), source
        if path.exists():
            name = path.stem if path.is_file() else path.resolve().name
        if name in self.by_name:
            raise LumoraError(f"two models would be named {name!r}: rename or delete one")
        settings = self._settings
        options = {x: getattr(settings, x) for x in ("context", "quantize", "activations")}
        spec = self._spec(name, source, **options)
        spec = spec._replace(search=settings.search, draft=settings.draft)
        self.by_name[name] = Deployment(spec, await self._verify(spec), None, settings, self._pool)
        await self.by_name[name].warm_up()

    def check_can_deploy(self, name: str) -> None:
        if name in self.by_name:
            self._live_version(name)  # This rejects a model from the command line.
            return
        check_deployment_name(name)
        if len(self.by_name) >= MAX_DEPLOYMENTS:
            raise ApiError(409, f"there are {MAX_DEPLOYMENTS} deployments already: delete one")

    def revision(self, name: str) -> str:
        """A token that changes with the live version, the kept ones, or the order of rollbacks."""
        if name not in self.by_name:
            return "none"
        live = self.by_name[name].stored
        groups = [live] if live else [], self.catalog.versions(name), self.catalog.history(name)
        # Version numbers start again after a delete, whereas a folder's name is never reused.
        return digest([[version.folder.name for version in group] for group in groups])

    def check_revision(self, name: str, expected: str | None) -> None:
        """Refuse a change if the deployment has changed since the client last saw it."""
        if expected is None or expected == self.revision(name):
            return
        change = "has been deleted meanwhile"
        if name in self.by_name:
            change = f"has changed meanwhile, and is at version {self[name].spec.version}"
        raise ApiError(409, f"{name[:80]} {change}: this request did nothing")

    async def deploy(self, name: str, folder: Path, if_revision: str | None) -> None:
        """Verify and compile the uploaded file in `folder`, store it, and make it live."""
        spec = self._stored_spec(name, folder, PLAIN_CACHE)
        async with self._compile_lock:
            try:
                metadata = await self._verify(spec)
            except ApiError as error:  # The client should not see the server's paths.
                message = str(error).replace(spec.source, "the uploaded file")
                raise ApiError(error.status, message) from error
        async with self._changing(name, if_revision):
            version = self.catalog.add(name, folder, metadata)
            await self._switch_to(version, self._excess_versions(version))

    async def roll_back(self, name: str, if_revision: str | None) -> None:
        """Return to the version that was live before this one."""
        async with self._changing(name, if_revision):
            live, history = self._live_version(name), self.catalog.history(name)
            if not history:
                problem = f"{name} keeps no version that was live before {live.number}"
                raise ApiError(409, f"{problem}: activate one by number ({self._kept_text(name)})")
            await self._make_live(history[0], is_rollback=True)

    async def activate(self, name: str, number: int, if_revision: str | None) -> None:
        """Make any kept version live."""
        async with self._changing(name, if_revision):
            if self._live_version(name).number == number:
                return
            kept = {version.number: version for version in self.catalog.versions(name)}
            if number not in kept:
                raise ApiError(404, f"{name} has no version {number} ({self._kept_text(name)})")
            await self._make_live(kept[number], is_rollback=False)

    async def delete(self, name: str, if_revision: str | None) -> None:
        async with self._changing(name, if_revision):
            self._live_version(name)  # This rejects a model from the command line.
            self._retire(self[name], self.catalog.versions(name))
            del self.by_name[name]

    async def autotune(self, version: StoredVersion) -> None:
        """Search for faster kernels in a temporary worker. The results go to the tuned cache."""
        spec = self._stored_spec(version.name, version.folder, TUNED_CACHE)
        spec = spec._replace(search=self._settings.idle_search, memory=version.metadata["memory"])
        await self._pool.precompile(spec)

    async def switch_to_tuned(self, version: StoredVersion) -> None:
        """Start using the tuned cache, unless the version has stopped being live."""
        async with self._change_lock:
            if version.name in self.by_name and self[version.name].stored == version:
                await self._switch_to(self.catalog.mark_tuned(version))

    @asynccontextmanager
    async def _changing(self, name: str, if_revision: str | None) -> AsyncIterator[None]:
        async with self._change_lock:
            self.check_revision(name, if_revision)
            yield

    async def _verify(self, spec: WorkerSpec) -> dict[str, Any]:
        """Check that a model loads, compiles and fits the budget, and return its metadata."""
        if self._settings.ray:  # This machine may not have the replicas' device.
            spec = spec._replace(device="cpu", search=0)
        metadata = await self._pool.precompile(spec)
        self._pool.check_fits(metadata["memory"])
        return metadata

    def _live_version(self, name: str) -> StoredVersion:
        """Raises an error for a name that is unknown, or whose model cannot be changed."""
        if (version := self[name].stored) is None:
            raise ApiError(409, f"{name} was given on the server's command line, and cannot change")
        return version

    def _kept_text(self, name: str) -> str:
        return f"it keeps: {', '.join(str(v.number) for v in self.catalog.versions(name))}"

    def _excess_versions(self, uploaded: StoredVersion) -> list[StoredVersion]:
        """The oldest versions beyond the limit, except the one that a rollback would need."""
        versions = self.catalog.versions(uploaded.name)
        needed = [uploaded, *self.catalog.history(uploaded.name)[:1]]
        excess = max(len(versions) - MAX_KEPT_VERSIONS, 0)
        return [version for version in versions if version not in needed][:excess]

    async def _make_live(self, version: StoredVersion, is_rollback: bool) -> None:
        self._pool.check_fits(version.metadata["memory"])
        self.catalog.make_live(version, is_rollback)
        await self._switch_to(version)

    async def _switch_to(self, version: StoredVersion, drop: Sequence[StoredVersion] = ()) -> None:
        """Replace the live deployment. The old worker serves until the new one is ready."""
        old, new = self.by_name.get(version.name), self._deployment(version)
        if old and old.state == "running":
            await new.warm_up()
        self.by_name[version.name] = new
        suffix = ", tuned" if version.is_tuned else ""
        log.info(f"{version.name} is at version {version.number}{suffix}")
        if old:
            self._retire(old, drop, version.folder / PLAIN_CACHE if version.is_tuned else None)

    def _retire(
        self, old: Deployment, drop: Sequence[StoredVersion], stale_cache: Path | None = None
    ) -> None:
        """Delete versions from the catalog now, and their files once `old` has drained."""

        async def drain_and_clean_up() -> None:
            await old.drain()
            for version in drop:
                self.catalog.remove_if_unused(version.folder)
            if stale_cache:
                shutil.rmtree(stale_cache, ignore_errors=True)

        self.catalog.delete(drop)
        task = asyncio.create_task(drain_and_clean_up())
        self._draining.add(task)  # The event loop keeps only a weak reference.
        task.add_done_callback(self._draining.discard)

    def _deployment(self, version: StoredVersion) -> Deployment:
        cache = TUNED_CACHE if version.is_tuned else PLAIN_CACHE
        spec = self._stored_spec(version.name, version.folder, cache)
        spec = spec._replace(version=version.number)
        return Deployment(spec, version.metadata, version, self._settings, self._pool)

    def _stored_spec(self, name: str, folder: Path, cache: str) -> WorkerSpec:
        """An uploaded file keeps the context and the quantisation that it was exported with."""
        return self._spec(name, str(folder / MODEL_FILE))._replace(cache=str(folder / cache))

    def _spec(self, name: str, source: str, **model_options: Any) -> WorkerSpec:
        settings = self._settings
        options = {x: getattr(settings, x) for x in ("cache_tokens", "kv_cache")} | model_options
        machine = settings.device, settings.threads
        return WorkerSpec(
            name, source, *machine, settings.max_batch, options, speculate=settings.speculate
        )
