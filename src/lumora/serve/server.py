"""Listening, until the process is told to stop."""

import gc
import logging
import resource
import signal
import socket
from contextlib import suppress

import uvicorn
import uvloop

from lumora.errors import LumoraError
from lumora.serve import app
from lumora.serve.guard import is_loopback
from lumora.serve.service import Service
from lumora.serve.settings import Settings

_log = logging.getLogger("lumora.serve")


def serve(settings: Settings) -> None:
    _log.addHandler(logging.StreamHandler())
    _log.setLevel(logging.INFO)
    # Each caller takes a descriptor, and a full queue must be answered, not left unaccepted.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    # uvicorn raises the signal again once it has drained. Either then ends with the clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    service = Service(settings)
    with _bind(settings, service.keys.are_needed()) as listener:
        async with service.running():
            config = uvicorn.Config(
                app.create(service),
                http="h11",  # It bounds the size of the headers.
                ws="none",
                lifespan="off",
                log_level="error",
                access_log=False,
                server_header=False,
                timeout_keep_alive=75,  # Longer than clients keep a connection, so they close it.
                timeout_graceful_shutdown=int(settings.deadline),
            )
            gc.freeze()  # What the modules hold is not worth looking at again.
            listener.listen(config.backlog)
            host, port = listener.getsockname()[:2]
            _log.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
            await uvicorn.Server(config).serve([listener])


def _bind(settings: Settings, has_keys: bool) -> socket.socket:
    """Bound before any model is loaded, so that a port in use is reported at once."""
    host, port = settings.host, settings.port
    if not (has_keys or is_loopback(host)):
        remedy = "give --api-key, or make one with `lumora keys add NAME`"
        raise LumoraError(
            f"other machines can reach the host {host!r}, so it needs a key: {remedy}"
        )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        remedy = "choose another --host or --port"
        raise LumoraError(f"cannot listen on {host}:{port} ({error.strerror}): {remedy}") from error
    return listener
