"""`lumora serve`: starts the inference server. Its options are the fields of `ServerSettings`."""

from importlib.util import find_spec

from lumora.errors import LumoraError
from lumora.serve.settings import ServerSettings

_REQUIRED_PACKAGES = ("fastapi", "llguidance", "prometheus_client", "uvicorn", "uvloop")


def serve(settings: ServerSettings) -> None:
    """Serve models over HTTP, with a web page to manage them."""
    if not all(map(find_spec, _REQUIRED_PACKAGES)):
        raise LumoraError("the server needs more packages: pip install 'lumora[serve]'")
    if settings.ray and not find_spec("ray"):
        raise LumoraError("--ray needs more packages: pip install 'lumora[ray]'")
    from lumora.serve import server

    server.serve(settings)
