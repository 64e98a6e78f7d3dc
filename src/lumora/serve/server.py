"""Binds the server's socket, and runs uvicorn on it until the process is told to stop."""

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
from lumora.serve.auth import is_loopback
from lumora.serve.errors import log
from lumora.serve.service import Service
from lumora.serve.settings import ServerSettings


def serve(settings: ServerSettings) -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # Each connection takes a file descriptor, and even one that will get a 429 must be accepted.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    # uvicorn raises the signal again after draining. SIGTERM should then clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvloop.run(_serve(settings))


async def _serve(settings: ServerSettings) -> None:
    service = Service(settings)
    with _bind(settings, service.keys.are_required()) as listener:
        async with service.running():
            config = uvicorn.Config(
                app.create(service),
                http="h11",  # This parser limits the size of headers.
                ws="none",
                lifespan="off",
                log_level="error",
                access_log=False,
                server_header=False,
                timeout_keep_alive=75,  # Longer than clients' own, so that they close first.
                timeout_graceful_shutdown=int(settings.deadline),
            )
            gc.freeze()  # Later collections skip the objects that were created at start-up.
            listener.listen(config.backlog)
            host, port = listener.getsockname()[:2]
            url_host = f"[{host}]" if ":" in host else host
            log.info(f"Serving on http://{url_host}:{port}")
            await uvicorn.Server(config).serve([listener])


def _bind(settings: ServerSettings, has_keys: bool) -> socket.socket:
    """Bind before any model is loaded, so that a port that is in use is reported at once."""
    host, port = settings.host, settings.port
    if not (has_keys or is_loopback(host)):
        remedy = "give --api-key, or make one with `lumora keys add NAME`"
        raise LumoraError(f"the host {host!r} is not loopback, so it needs a key: {remedy}")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        remedy = "choose another --host or --port"
        raise LumoraError(f"cannot listen on {host}:{port} ({error.strerror}): {remedy}") from error
    return listener
