"""The routes under `/api`, through which the command line and the page manage deployments."""

from importlib.metadata import version as package_version
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request

from lumora.serve import bodies, usage
from lumora.serve.auth import require_admin
from lumora.serve.catalog import MODEL_FILE
from lumora.serve.service import Service

_Json = dict[str, Any]
_MAX_SECONDS = 2**40  # Far in the future, and still safe for SQLite's integer arithmetic.
_IfRevision = Annotated[
    str | None, Query(description="Do nothing unless the deployment still has this `revision`.")
]
_ADMIN_ONLY = [Depends(require_admin)]


def router(service: Service) -> APIRouter:
    routes, deployments = APIRouter(prefix="/api"), service.deployments
    path = "/deployments/{name:path}"

    @routes.get("/service")
    async def about(request: Request) -> _Json:
        caller = request.scope["caller"]
        return {
            "version": package_version("lumora"),
            "key": caller.name,
            "right": "deploy" if caller.may_deploy else "call",
            "keyless": not service.keys.are_required(),
            "price": service.settings.price,
            "memory": {"budget": service.pool.budget, "used": service.pool.used_bytes},
            "most_upload_bytes": service.max_upload_bytes,
        }

    @routes.get("/deployments")
    async def list_deployments(request: Request) -> _Json:
        return {"deployments": [await show(name, request) for name in sorted(deployments.by_name)]}

    @routes.post(path + "/rollback", dependencies=_ADMIN_ONLY)
    async def roll_back(name: str, request: Request, if_revision: _IfRevision = None) -> _Json:
        with service.tuner.paused():
            await deployments.roll_back(name, if_revision)
        return await show(name, request)

    @routes.post(path + "/versions/{version}/activate", dependencies=_ADMIN_ONLY)
    async def activate(
        name: str, version: int, request: Request, if_revision: _IfRevision = None
    ) -> _Json:
        with service.tuner.paused():
            await deployments.activate(name, version, if_revision)
        return await show(name, request)

    @routes.get(path)
    async def show(name: str, request: Request) -> _Json:
        deployment, history = deployments[name], deployments.catalog.history(name)
        metadata = deployment.metadata
        url = "classify" if metadata["routes"] == ["classify"] else "v1"
        if "infer" in metadata["routes"]:
            url = f"v2/models/{quote(name, safe='')}/infer"
        return {
            "name": name,
            "url": f"{request.base_url}{url}",
            "version": deployment.spec.version,
            "versions": [
                {"version": kept.number, "bytes": kept.bytes, "created": kept.created}
                for kept in deployments.catalog.versions(name)
            ],
            "can_roll_back": bool(history),
            "previous_version": history[0].number if history else None,
            "revision": deployments.revision(name),
            "pinned": deployment.stored is None,
            "state": deployment.state,
            "tuning": service.tuner.state(deployment.stored),
            "workers": deployment.replicas,
            "queued": deployment.in_flight if request.scope["caller"].may_deploy else None,
            "memory": deployment.memory_bytes,
            "error": deployment.error,
            **{key: metadata[key] for key in ("kind", "routes", "batch", "inputs", "outputs")},
        }

    @routes.put(path, dependencies=_ADMIN_ONLY)
    async def deploy(name: str, request: Request, if_revision: _IfRevision = None) -> _Json:
        deployments.check_can_deploy(name)
        deployments.check_revision(name, if_revision)  # Checking early can spare the upload.
        service.uploads.acquire(1)
        try:
            with deployments.catalog.new_folder() as folder:
                await bodies.save(request, folder / MODEL_FILE, service)
                with service.tuner.paused():
                    await deployments.deploy(name, folder, if_revision)
        finally:
            service.uploads.release(1)
        return await show(name, request)

    @routes.delete(path, status_code=204, dependencies=_ADMIN_ONLY)
    async def delete(name: str, if_revision: _IfRevision = None) -> None:
        with service.tuner.paused():
            await deployments.delete(name, if_revision)

    @routes.get("/usage")
    async def show_usage(
        request: Request,
        since: Annotated[float, Query(ge=0, le=_MAX_SECONDS)] = 0,
        step: Annotated[int | None, Query(gt=0, le=_MAX_SECONDS)] = None,
    ) -> _Json:
        caller = request.scope["caller"]
        only_key = None if caller.may_deploy else caller.name
        return {"usage": usage.totals(service.database, since, step, only_key)}

    return routes
