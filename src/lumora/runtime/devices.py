"""Which devices can be used on this machine, and their peak bandwidth and arithmetic rate."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lumora.compiler.backend import Backend, Limits, installed, open_backend
from lumora.errors import LumoraError
from lumora.runtime.options import Options
from lumora.storage.cache import cached_file


class DeviceStatus(NamedTuple):
    usable: bool
    description: str  # What it is, or why it cannot be used.


class _Devices(Mapping[str, DeviceStatus]):
    """Opens a back end only when it is looked up, since some take a second to load."""

    def __getitem__(self, name: str) -> DeviceStatus:
        if name == "reference":
            return DeviceStatus(True, "the NumPy interpreter: slow, for checking")
        if name not in installed():
            raise KeyError(name)
        try:
            return DeviceStatus(True, open_backend(name, None).description)
        except LumoraError as error:
            return DeviceStatus(False, str(error))

    def __iter__(self) -> Iterator[str]:
        return iter([*installed(), "reference"])

    def __len__(self) -> int:
        return len(installed()) + 1

    def __repr__(self) -> str:
        return repr(dict(self))


def devices() -> Mapping[str, DeviceStatus]:
    """Every device by name, with whether it can be used here."""
    return _Devices()


def limits(device: str = "cpu", threads: int | None = None) -> Limits:
    """Measure the device's memory bandwidth and peak arithmetic now. It takes about a second."""
    options = Options("cpu" if device == "reference" else device, threads=threads)
    return open_backend(options.device, options.threads).limits()


def cached_limits(backend: Backend) -> Limits:
    """The device's limits, measured once and then read from the cache."""
    name = f"{backend.fingerprint}.limits"
    path = cached_file("plans", name, lambda p: p.write_text(json.dumps(backend.limits())))
    return Limits(*json.loads(path.read_bytes()))
