"""OpenAI's API, and the routes that others add to it. They find the model, and then relay."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from lumora.serve.errors import ApiError
from lumora.serve.forms import Form
from lumora.serve.limits import MAX_AUDIO_BYTES, MAX_REQUEST_BYTES
from lumora.serve.parsing import parse
from lumora.serve.relay import RelayResponse
from lumora.serve.service import Service

_FORM_ROUTES = "audio/transcriptions", "audio/translations"  # The others take JSON.
# Each route as a worker knows it, with its paths. Errors name the first.
_PATHS = {
    **{x: [f"/v1/{x}"] for x in ("chat/completions", "completions", "embeddings", "responses")},
    "rerank": ["/v1/rerank", "/v2/rerank", "/rerank"],
    "classify": ["/classify"],
    **{x: [f"/v1/{x}"] for x in _FORM_ROUTES},
}


class _ModelField(BaseModel):
    model: str | None = None


def router(service: Service) -> APIRouter:
    routes, deployments = APIRouter(), service.deployments

    def models_for(*wanted: str) -> list[str]:
        """The names of the models that serve any of these routes."""
        models = deployments.by_name.items()
        return [name for name, model in models if set(wanted) & set(model.metadata["routes"])]

    def resolve_model(route: str, name: str) -> str:
        """`model` may omit a Hub name's owner, or be absent if only one model serves the route."""
        candidates, path = models_for(route), _PATHS[route][0]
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
            content_type = request.headers.get("content-type", "")

            def find_model(body: bytes) -> str:
                if route in _FORM_ROUTES:
                    return resolve_model(route, Form(body, content_type).text("model"))
                return resolve_model(route, parse(_ModelField, body).model or "")

            limit = MAX_AUDIO_BYTES if route in _FORM_ROUTES else MAX_REQUEST_BYTES
            fields = {"route": route, "content_type": content_type}
            return RelayResponse(service, request, find_model, limit, **fields)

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
