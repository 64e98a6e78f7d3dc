"""The routes under `/v2`: the Open Inference Protocol, with extensions for Triton's client."""

import re
from importlib.metadata import version as package_version
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lumora.serve.deployment import Deployment
from lumora.serve.errors import ApiError
from lumora.serve.relay import RelayResponse
from lumora.serve.service import Service

_PLATFORM = "lumora"
_INFER_PATH = re.compile(r"/v2/models/([^/]+)/infer")


def _relay(service: Service, request: Request, name: str) -> RelayResponse:
    length = request.headers.get("inference-header-content-length")
    encoding = request.headers.get("content-encoding")
    return RelayResponse(service, request, name, route="infer", json_size=length, encoding=encoding)


def with_fast_path(app: ASGIApp, service: Service) -> ASGIApp:
    """Let inference requests bypass FastAPI, which would be a fifth of the server's work."""

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        match = scope["method"] == "POST" and _INFER_PATH.fullmatch(scope["path"])
        target = _relay(service, Request(scope, receive), match[1]) if match else app
        await target(scope, receive, send)

    return dispatch


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v2")

    def requested(request: Request) -> Deployment:
        deployment = service.deployments[request.path_params["name"]]
        name, live = deployment.spec.name, str(deployment.spec.version)
        if request.path_params.get("version", live) != live:
            raise ApiError(404, f"only the live version of {name} is served, which is {live}")
        return deployment

    async def infer(request: Request) -> Response:
        return _relay(service, request, requested(request).spec.name)

    async def metadata(request: Request) -> dict[str, Any]:
        deployment = requested(request)
        tensors = {side: deployment.metadata[side] for side in ("inputs", "outputs")}
        name, versions = deployment.spec.name, [str(deployment.spec.version)]
        return {"name": name, "versions": versions, "platform": _PLATFORM, **tensors}

    async def ready(request: Request) -> dict[str, Any]:
        """A model without a worker is ready too, because a request starts one."""
        if (deployment := requested(request)).state == "failed":
            raise ApiError(400, str(deployment.error))
        return {"name": deployment.spec.name, "ready": True}

    async def config(request: Request) -> dict[str, Any]:
        deployment = requested(request)
        # To Triton, a max_batch_size of 0 means that the shapes include any batch axis.
        result = {"name": deployment.spec.name, "platform": _PLATFORM, "max_batch_size": 0}
        for side in ("input", "output"):
            result[side] = [
                {"name": t["name"], "data_type": f"TYPE_{t['datatype']}", "dims": t["shape"]}
                for t in deployment.metadata[f"{side}s"]
            ]
        return result

    for prefix in ("/models/{name}", "/models/{name}/versions/{version}"):
        # The handlers take their path parameters from the request, so FastAPI cannot list them.
        parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
        extra = {"parameters": [parameter | {"name": n} for n in re.findall(r"{(\w+)}", prefix)]}
        routes.post(f"{prefix}/infer", openapi_extra=extra)(infer)
        for suffix, handler in ("", metadata), ("/ready", ready), ("/config", config):
            routes.get(prefix + suffix, openapi_extra=extra)(handler)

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
        return [
            {"name": name, "version": str(model.spec.version)}
            | {"state": "UNAVAILABLE" if model.error else "READY", "reason": model.error or ""}
            for name, model in service.deployments.by_name.items()
        ]

    return routes
