"""The server's settings. Each field is also the option of `lumora serve` that has its name."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from lumora.errors import LumoraError

IDLE_SEARCH_SECONDS = 60.0  # As long as `lumora tune` takes. No request waits for it.

DataFolder = Annotated[
    Path | None,
    Option(metavar="DIR", envvar="LUMORA_DATA", help="The folder for deployments, keys and usage."),
]


@dataclass(frozen=True, repr=False)  # A repr would show the keys.
class ServerSettings:
    data: DataFolder = None
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="Models to serve in addition to the deployed ones."),
    ] = None
    host: Annotated[str, Option(help="An address other than loopback needs a key.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LUMORA_API_KEY", help="A key that may call.")
    ] = None
    admin_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LUMORA_ADMIN_KEY", help="A key that may deploy.")
    ] = None
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Allow this CORS origin. May be repeated.")
    ] = None
    price: Annotated[float, Option(help="The price of one second of execution.")] = 0.0
    keep_alive: Annotated[
        float, Option(metavar="SECONDS", help="Stop a worker after it has been idle this long.")
    ] = 300
    deadline: Annotated[float, Option(metavar="SECONDS", min=1, help="Request timeout.")] = 60
    max_queue: Annotated[int, Option(min=1, help="Requests in flight for each model.")] = 256
    max_batch: Annotated[int, Option(min=1, help="The most rows in a batch.")] = 256
    max_upload: Annotated[str, Option(metavar="SIZE", help="The largest upload.")] = "32GiB"
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Budget for all workers. Default: 3/4 of the RAM.")
    ] = None
    context: Annotated[
        int | None,
        Option(min=1, help="Context length. Default: the model's own, if memory allows."),
    ] = None
    cache_tokens: Annotated[
        int | None, Option(min=1, help="Tokens in each model's KV cache. At least one context.")
    ] = None
    quantize: Annotated[Literal["q8", "q4"] | None, Option(help="Quantise the weights.")] = None
    kv_cache: Annotated[
        Literal["float32", "float16", "int8"] | None, Option(help="As for `lumora generate`.")
    ] = None
    activations: Annotated[
        Literal["float32", "bfloat16"] | None, Option(help="As for `lumora generate`.")
    ] = None
    speculate: Annotated[
        bool | None,
        Option("--speculate/--no-speculate", help="As for `lumora generate`.", show_default=False),
    ] = None
    draft: Annotated[
        str | None, Option(metavar="MODEL", help="A small model that drafts for each MODEL.")
    ] = None
    device: Annotated[str, Option(help="Where workers run: see `lumora devices`.")] = "cpu"
    threads: Annotated[int | None, Option(min=1, help="CPU threads for each worker.")] = None
    search: Annotated[
        float | None, Option(metavar="SECONDS", help="Autotuning budget. Default: 60, when idle.")
    ] = None
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run workers on Ray.")] = None
    max_replicas: Annotated[int, Option(min=1, help="With --ray: replicas for each model.")] = 8
    replica_requests: Annotated[
        int, Option(min=1, help="With --ray: the autoscaler's target of requests per replica.")
    ] = 16

    def __post_init__(self) -> None:
        numbers = {"price": self.price, "keep-alive": self.keep_alive, "deadline": self.deadline}
        for flag, value in {**numbers, "search": self.search or 0}.items():
            if not 0 <= value < math.inf:
                raise LumoraError(f"--{flag} must be a number, 0 or more, not {value}")
        if self.draft is not None and self.speculate is False:
            raise LumoraError("--draft needs speculation, which --no-speculate turns off: drop one")
        if self.draft is not None and not self.models:
            raise LumoraError("--draft is for the models on the command line: name one")
        if self.ray is not None and (self.ray.strip() in ("", "local") or "://" in self.ray):
            raise LumoraError("--ray takes a running cluster, as HOST:PORT or auto")

    @property
    def idle_search(self) -> float | None:
        """The budget for tuning a deployment in idle time. None leaves it to `LUMORA_SEARCH`."""
        if self.search is None and not os.environ.get("LUMORA_SEARCH", "").strip():
            return IDLE_SEARCH_SECONDS
        return self.search

    @property
    def tunes_when_idle(self) -> bool:
        """With Ray, timings on this machine would say nothing about the replicas."""
        seconds = os.environ["LUMORA_SEARCH"] if self.idle_search is None else self.idle_search
        return not self.ray and str(seconds).strip() not in ("0", "0.0")

    @property
    def origins(self) -> list[str]:
        return [origin.rstrip("/") for origin in self.allow_origin or []]


def parse_size(flag: str, text: str) -> int:
    """The number of bytes in a size such as `512MiB` or `8GB`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.strip().lower())
    if not match:
        raise LumoraError(f"{flag} must be a size such as 512MiB or 8GB, not {text!r}")
    number, prefix, is_binary = match.groups()
    exponent = ["", "k", "m", "g", "t"].index(prefix)
    return int(float(number) * (1024 if is_binary else 1000) ** exponent)
