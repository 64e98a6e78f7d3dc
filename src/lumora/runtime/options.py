"""The options of `compile`, checked as they are given."""

import math
import numbers
import os
from dataclasses import dataclass

from lumora.errors import LumoraError

MAX_THREADS = 1024  # A larger number is surely a mistake, and each thread needs scratch memory.


@dataclass(frozen=True)
class Options:
    device: str  # A name, or a mesh of devices.
    search: float | None = None
    threads: int | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        if self.search is not None:
            _seconds("search", self.search)
        if not (self.memory is None or (isinstance(self.memory, numbers.Real) and self.memory > 0)):
            raise LumoraError(f"memory must be a number of bytes, not {self.memory!r}")
        is_count = isinstance(self.threads, numbers.Integral) and 0 < self.threads <= MAX_THREADS
        if self.threads is not None and not is_count:
            raise LumoraError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads!r}")

    @property
    def seconds(self) -> float:
        """The autotuning budget. Nothing is measured unless a search is asked for."""
        if self.search is not None:
            return float(self.search)
        text = os.environ.get("LUMORA_SEARCH", "").strip()
        return _seconds("LUMORA_SEARCH", text) if text else 0.0


def _seconds(name: str, value: str | float) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise LumoraError(f"{name} must be a number of seconds, 0 or more, not {value!r}")
    return seconds
