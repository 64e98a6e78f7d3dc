"""The server's fixed limits, which bound its memory and disk use. docs/limits.md lists them."""

import re

from lumora.errors import LumoraError

MIB = 1 << 20
MAX_REQUEST_BYTES = 64 * MIB  # One request body, both before and after decompression.
MAX_AUDIO_BYTES = 256 * MIB  # A form with a recording: over two hours of 16-bit WAV at 16 kHz.
MAX_QUEUED_BYTES = 512 * MIB  # The bodies of all admitted requests together.
MAX_JOINED_BYTES = 64 * MIB  # The outputs of a request with more rows than the model's bound.
MAX_DEPLOYMENTS = 1000
MAX_KEPT_VERSIONS = 5  # For each deployment.
MAX_CONCURRENT_UPLOADS = 4
MAX_LOAD_SECONDS = 1800.0  # For a worker to load and compile its model.


def check_deployment_name(name: str) -> str:
    """Return the name, if it is safe to use in a URL."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise LumoraError(
            f"{name[:80]!r} cannot name a deployment: use up to 64 letters, digits, '.', '_' "
            "and '-', and begin with a letter or a digit"
        )
    return name
