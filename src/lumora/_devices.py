"""Which devices can be used here, and what they can do at most."""

import json
from typing import NamedTuple

from lumora import _store
from lumora.errors import LumoraError
from lumora.plan.backend import Backend, Limits, installed, open_backend
from lumora.runtime.options import Options


class DeviceStatus(NamedTuple):
    usable: bool
    description: str  # What it is, or why it cannot be used.


def devices() -> dict[str, DeviceStatus]:
    found = {}
    for name in installed():
        try:
            found[name] = DeviceStatus(True, open_backend(name, None).description)
        except LumoraError as error:
            found[name] = DeviceStatus(False, str(error))
    return found | {"reference": DeviceStatus(True, "the NumPy interpreter: slow, for checking")}


def limits(device: str = "cpu", threads: int | None = None) -> Limits:
    """Measure the device's memory bandwidth and float32 rate now. It takes about a second."""
    options = Options("cpu" if device == "reference" else device, threads=threads)
    return open_backend(options.device, options.threads).limits()


def known_limits(backend: Backend) -> Limits:
    """The limits as they were first measured."""
    name = f"{backend.fingerprint}.limits"
    path = _store.checked_file("plans", name, lambda p: p.write_text(json.dumps(backend.limits())))
    return Limits(*json.loads(path.read_bytes()))
