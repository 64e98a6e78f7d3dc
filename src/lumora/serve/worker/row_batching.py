"""Batches the texts or images of all waiting requests, which take turns. Each is one row."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import to_json

from lumora.errors import LumoraError
from lumora.serve.worker.handler import JSON_HEADERS, WorkerRequest

ROWS_PER_STEP = 32  # Between steps, the worker reads new requests and cancellations.


class Row(NamedTuple):
    value: Any
    tokens: int = 0


class RowJob(NamedTuple):
    """A valid request. `respond` makes its JSON object from the result of each of its rows."""

    rows: list[Row]
    respond: Callable[[list[Any]], dict[str, Any]]


@dataclass(eq=False)
class _RunningJob:
    request: WorkerRequest
    job: RowJob
    results: list[Any] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=lambda: {"seconds": 0.0, "input_tokens": 0})


class RowBatcher(ABC):
    metadata: dict[str, Any]

    def __init__(self, name: str, max_batch: int) -> None:
        self._name, self._max_rows = name, min(max_batch, ROWS_PER_STEP)
        self._running: list[_RunningJob] = []

    @abstractmethod
    def _parse(self, request: WorkerRequest) -> RowJob: ...

    @abstractmethod
    def _run(self, values: list[Any]) -> Sequence[Any]:
        """The result of each row. An error fails every request that has a row among them."""

    def submit(self, request: WorkerRequest) -> None:
        self._running.append(_RunningJob(request, self._parse(request)))

    def max_wait(self) -> float | None:
        return 0.0 if self._running else None

    def step(self) -> None:
        for running in [r for r in self._running if r.request.is_cancelled]:
            self._running.remove(running)
            running.request.abort(usage=running.usage)
        waiting = ((r, row) for r in self._running for row in r.job.rows[len(r.results) :])
        if not (batch := list(islice(waiting, self._max_rows))):
            return
        served, start = dict.fromkeys(running for running, _ in batch), time.perf_counter()
        try:
            results = self._run([row.value for _, row in batch])
        except LumoraError as error:
            for running in served:
                self._running.remove(running)
                running.request.fail(error, usage=running.usage)
            return
        seconds, work = time.perf_counter() - start, sum(row.tokens or 1 for _, row in batch)
        for (running, row), result in zip(batch, results, strict=True):
            running.results.append(result)
            running.usage["seconds"] += seconds * (row.tokens or 1) / work
            running.usage["input_tokens"] += row.tokens
        self._running.sort(key=served.__contains__)  # Requests take turns.
        for running in list(self._running):
            if len(running.results) < len(running.job.rows):
                running.request.send()  # A heartbeat.
            else:
                self._finish(running, batch_size=len(served))

    def _finish(self, running: _RunningJob, batch_size: int) -> None:
        self._running.remove(running)
        fields = {"usage": running.usage, "observations": {"batch_size": batch_size}}
        try:
            answer = running.job.respond(running.results)
        except LumoraError as error:
            return running.request.fail(error, **fields)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), running.usage["input_tokens"])
        body = to_json({"object": "list", **answer, "model": self._name, "usage": usage})
        running.request.finish(body, headers=JSON_HEADERS, **fields)
