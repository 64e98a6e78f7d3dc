"""OpenAI's API. The server finds the model that a request names, and a worker does the rest."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from lumora.serve.deployments import Deployment
from lumora.serve.parsing import parse
from lumora.serve.refusals import RefusalError
from lumora.serve.relay import Relay
from lumora.serve.service import Service

ROUTES = ("chat/completions", "completions", "embeddings", "responses")


class _Named(BaseModel):
    model: str | None = None


def router(service: Service) -> APIRouter:
    routes, deployments = APIRouter(prefix="/v1"), service.deployments

    def answering(*wanted: str) -> list[str]:
        found = deployments.by_name.items()
        return [name for name, x in found if {*wanted} & {*x.runner.description["routes"]}]

    def named(route: str, body: bytes) -> str:
        """A Hub name may come without its owner, and the only model that could answer unnamed."""
        name, able = parse(_Named, body).model, answering(route)
        if name not in deployments.by_name:
            alike = [x for x in able if not name or x.rpartition("/")[2] == name]
            if not name and len(alike) != 1:
                message = f"model must name one of those for /v1/{route}: {able[:10]}"
                raise RefusalError(400, message, param="model")
            name = alike[0] if len(alike) == 1 else name
        if (found := deployments[str(name)].runner).spec.name not in able:
            kind = found.description["kind"]
            message = f"{name} is of the kind {kind!r}, and does not answer /v1/{route}"
            raise RefusalError(400, f"{message}. These do: {able[:10]}", param="model")
        return found.spec.name

    def add(route: str) -> None:
        @routes.post(f"/{route}")
        async def answer(request: Request) -> Response:
            return Relay(service, request, partial(named, route), {"route": route})

    for route in ROUTES:
        add(route)

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [_shown(deployments[x]) for x in answering(*ROUTES)]}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return _shown(deployments[name])

    return routes


def _shown(deployment: Deployment) -> dict[str, Any]:
    runner, created = deployment.runner, deployment.version.created if deployment.version else 0
    shown = {"id": runner.spec.name, "object": "model", "created": int(created)}
    return shown | {"owned_by": "lumora", "max_model_len": runner.description.get("context")}
