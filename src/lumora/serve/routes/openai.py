"""OpenAI's API, and the routes that others add to it. They find the model, and then relay."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from lumora.serve.errors import ApiError
from lumora.serve.parsing import parse
from lumora.serve.relay import RelayResponse
from lumora.serve.service import Service

# Each route as a worker knows it, with its paths. Errors name the first.
_PATHS = {
    **{x: [f"/v1/{x}"] for x in ("chat/completions", "completions", "embeddings", "responses")},
    "rerank": ["/v1/rerank", "/v2/rerank", "/rerank"],
    "classify": ["/classify"],
}


class _ModelField(BaseModel):
    model: str | None = None


def router(service: Service) -> APIRouter:
    routes, deployments = APIRouter(), service.deployments

    def models_for(*wanted: str) -> list[str]:
        """The names of the models that serve any of these routes."""
        models = deployments.by_name.items()
        return [name for name, model in models if set(wanted) & set(model.metadata["routes"])]

    def resolve_model(route: str, body: bytes) -> str:
        """`model` may omit a Hub name's owner, or be absent if only one model serves the route."""
        name, candidates = parse(_ModelField, body).model or "", models_for(route)
        path = _PATHS[route][0]
        if name not in deployments.by_name:
            matches = [full for full in candidates if not name or full.rpartition("/")[2] == name]
            if len(matches) == 1:
                return matches[0]
            if not name:
                message = f"model must name one of the models for {path}: {candidates[:10]}"
                raise ApiError(400, message, param="model")
        if name not in candidates:
            kind = deployments[name].metadata["kind"]
            message = f"{name} is of the kind {kind!r}, and does not answer {path}"
            raise ApiError(400, f"{message}. These do: {candidates[:10]}", param="model")
        return name

    def add_route(route: str, path: str) -> None:
        @routes.post(path)
        async def answer(request: Request) -> Response:
            return RelayResponse(service, request, partial(resolve_model, route), route=route)

    for route, paths in _PATHS.items():
        for path in paths:
            add_route(route, path)

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in models_for(*_PATHS)]}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        stored, metadata = deployments[name].stored, deployments[name].metadata
        result = {"id": name, "object": "model", "created": int(stored.created) if stored else 0}
        return result | {"owned_by": "lumora", "max_model_len": metadata.get("context")}

    return routes
