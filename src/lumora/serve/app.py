"""Builds the ASGI application: the routes and the web page, behind authentication and CORS."""

from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from lumora.serve.auth import EXPECTED_ERRORS, AuthMiddleware, error_response, require_admin
from lumora.serve.errors import ApiError, without_pydantic_wording
from lumora.serve.routes import inference, management, openai
from lumora.serve.service import Service

_PAGE_FOLDER = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create(service: Service) -> ASGIApp:
    app = AuthMiddleware(inference.with_fast_path(routed(service), service), service)
    if origins := service.settings.origins:
        return CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=["*"])
    return app


def routed(service: Service) -> FastAPI:
    """The application without its middleware."""
    # FastAPI's documentation pages are off because they load scripts from other sites.
    app = FastAPI(title="Lumora", version=version("lumora"), docs_url=None, redoc_url=None)
    for module in (inference, openai, management):
        app.include_router(module.router(service))
    page_files = {path.name: path for path in _PAGE_FOLDER.iterdir()}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return await page_file("index.html")

    @app.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in page_files:
            raise HTTPException(404)
        return FileResponse(page_files[name], headers=_PAGE_HEADERS)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", dependencies=[Depends(require_admin)])
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # Without these, FastAPI would send a 500 before the error reached `AuthMiddleware`.
    for error_type in EXPECTED_ERRORS:
        app.add_exception_handler(error_type, error_response)

    @app.exception_handler(HTTPException)
    async def unknown_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        response = await error_response(request, ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        message = f"{first['loc'][-1]}: {without_pydantic_wording(first['msg'])}"
        return await error_response(request, ApiError(400, message))

    return app
