"""What an operator chooses, and the limits that nobody does."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from lumora.errors import LumoraError

MIB = 1 << 20
MOST_REQUEST_BYTES = 64 * MIB
MOST_QUEUED_BYTES = 512 * MIB
MOST_DEPLOYMENTS, KEPT_VERSIONS, MOST_UPLOADS = 1000, 5, 4
MOST_START_SECONDS = 1800.0
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def default_memory() -> int:
    """Three quarters of the machine's memory, or of the container's."""
    limit, total = Path("/sys/fs/cgroup/memory.max"), psutil.virtual_memory().total
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text) if text.isdigit() else total) * 3 // 4


@dataclass(frozen=True)
class Settings:
    data: Path
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    price: float = 0.0
    keep_alive: float = 300.0
    deadline: float = 60.0
    most_queued: int = 256
    most_batch: int = 256
    most_upload_bytes: int = 32 << 30
    memory: int = field(default_factory=default_memory)
    device: str = "cpu"
    threads: int | None = None
    search: float | None = None
    ray: str | None = None
    most_replicas: int = 8
    replica_requests: int = 16
    models: tuple[str, ...] = ()
    model_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        numbers = {"price": self.price, "keep-alive": self.keep_alive, "deadline": self.deadline}
        for flag, value in {**numbers, "search": self.search or 0}.items():
            if not 0 <= value < math.inf:
                raise LumoraError(f"--{flag} must be a number, 0 or more, not {value}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise LumoraError(
            f"{name[:80]!r} cannot name a deployment: use up to 64 letters, digits, '.', '_' "
            "and '-', and begin with a letter or a digit"
        )
    return name
