"""The Open Inference Protocol, and the extensions that Triton's client asks for."""

import re
from importlib.metadata import version as package_version
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lumora.serve.refusals import RefusalError
from lumora.serve.relay import Relay
from lumora.serve.runner import Runner
from lumora.serve.service import Service

_PLATFORM = "lumora"
_INFER = re.compile(r"/v2/models/([^/]+)/infer")


def _relay(service: Service, request: Request, name: str) -> Relay:
    fields = {
        "route": "infer",
        "json_bytes": request.headers.get("inference-header-content-length"),
        "encoding": request.headers.get("content-encoding"),
    }
    return Relay(service, request, name, fields)


def with_short_cut(app: ASGIApp, service: Service) -> ASGIApp:
    """The usual call goes round FastAPI's layers, which would be a fifth of the server's work."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        found = scope["method"] == "POST" and _INFER.fullmatch(scope["path"])
        chosen = _relay(service, Request(scope, receive), found[1]) if found else app
        await chosen(scope, receive, send)

    return answer


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v2")

    def runner_of(request: Request) -> Runner:
        runner = service.deployments[request.path_params["name"]].runner
        name, live = runner.spec.name, str(runner.spec.version)
        if request.path_params.get("version", live) != live:
            raise RefusalError(404, f"only the live version of {name} is served, which is {live}")
        return runner

    async def infer(request: Request) -> Response:
        return _relay(service, request, runner_of(request).spec.name)

    async def metadata(request: Request) -> dict[str, Any]:
        runner = runner_of(request)
        ports = {side: runner.description[side] for side in ("inputs", "outputs")}
        versions = [str(runner.spec.version)]
        return {"name": runner.spec.name, "versions": versions, "platform": _PLATFORM, **ports}

    async def ready(request: Request) -> dict[str, Any]:
        """One with no worker is ready too: a request starts one."""
        if (runner := runner_of(request)).state == "failed":
            raise RefusalError(400, str(runner.error))
        return {"name": runner.spec.name, "ready": True}

    async def config(request: Request) -> dict[str, Any]:
        runner = runner_of(request)
        ports = {
            side: [
                {"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"]}
                for x in runner.description[f"{side}s"]
            ]
            for side in ("input", "output")
        }
        # To Triton, a size of 0 says that the shapes are whole, with any batch axis in them.
        return {"name": runner.spec.name, "platform": _PLATFORM, "max_batch_size": 0, **ports}

    for model in ("/models/{name}", "/models/{name}/versions/{version}"):
        # Each handler reads these from the request, so FastAPI cannot describe them itself.
        names = [x.strip("{}") for x in model.split("/") if x.startswith("{")]
        path = {"in": "path", "required": True, "schema": {"type": "string"}}
        described = {"parameters": [path | {"name": name} for name in names]}
        routes.post(f"{model}/infer", openapi_extra=described)(infer)
        for end, handler in ("", metadata), ("/ready", ready), ("/config", config):
            routes.get(model + end, openapi_extra=described)(handler)

    @routes.get("")
    async def server() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": _PLATFORM, "version": package_version("lumora"), "extensions": extensions}

    @routes.get("/health/live")
    async def is_live() -> dict[str, bool]:
        return {"live": True}

    @routes.get("/health/ready")
    async def is_ready() -> dict[str, bool]:
        return {"ready": True}

    @routes.post("/repository/index")
    async def index() -> list[dict[str, str]]:
        runners = [x.runner for x in service.deployments.by_name.values()]
        return [
            {"name": x.spec.name, "version": str(x.spec.version)}
            | {"state": "UNAVAILABLE" if x.error else "READY", "reason": x.error or ""}
            for x in runners
        ]

    return routes
