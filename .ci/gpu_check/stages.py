"""Runs benchmarks in two stages: all workers prepare at once, and then one at a time measures.

A worker keeps what it has prepared. If it is lost, the job that it was on fails, and its others are
prepared again in a further round.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from supervisor import OutOfTimeError, Suite, Worker, threads

PREPARING_SHARE = 0.6  # Of the time that is left. Then whatever is ready is measured.


@dataclass
class StagedSuite(Suite):
    """Its workers also send `slowest_first`, and are asked ("prepare" or "measure", name)."""

    prepare_seconds: float = float("inf")
    _order: list[str] = field(default_factory=list)  # For measuring.
    _prepared: dict[str, tuple[Worker, float]] = field(default_factory=dict)  # And in what time.

    def run(self, workers: int, until: float) -> None:
        while self.begin() and self._has_work and (now := time.monotonic()) < until:
            try:
                with threads(workers, now + PREPARING_SHARE * (until - now)) as (pool, stop):
                    list(pool.map(self.fill_slot, [stop] * workers))
                with threads(1, until) as (_, stop):
                    self._measure_all(stop)
            finally:
                for worker in {worker for worker, _ in self._prepared.values()}:
                    self._discard(worker)
            if self.results.has_failed(self.name, self._start_name):
                return

    def _note_jobs(self, greeting: dict[str, Any]) -> None:
        self._order = greeting["jobs"]
        super()._note_jobs(greeting)
        with self._lock:
            ordered = sorted(self._queue, key=greeting["slowest_first"].index)
            self._queue.clear()
            self._queue.extend(ordered)

    def _release(self, worker: Worker) -> None:
        with self._lock:
            is_idle = all(owner is not worker for owner, _ in self._prepared.values())
        if is_idle:
            worker.close()

    def _discard(self, worker: Worker) -> None:
        worker.close()
        with self._lock:
            for name in [x for x, (owner, _) in self._prepared.items() if owner is worker]:
                del self._prepared[name]
                self._queue.append(name)

    def _run_jobs(self, worker: Worker, stop: threading.Event) -> None:
        while not stop.is_set() and (name := self._next_job()):
            try:
                result = self._ask(worker, ("prepare", name), self.prepare_seconds, stop)
            except OutOfTimeError:
                self._discard(worker)  # It may not run on beside a measurement.
                self._queue.append(name)
                raise
            if result["outcome"] == "passed":
                with self._lock:
                    self._prepared[name] = worker, result["seconds"]
                print(f"Prepared {name} in {result['seconds']:.0f} s", flush=True)
            elif self._record(name, result):
                return self._discard(worker)

    def _measure_all(self, stop: threading.Event) -> None:
        for name in self._order:
            if name in self._prepared and not stop.is_set():
                worker, seconds = self._prepared[name]
                try:
                    result = self._ask(worker, ("measure", name), self.job_seconds, stop)
                except OutOfTimeError:
                    return
                del self._prepared[name]
                if self._record(name, result | {"seconds to prepare": seconds}):
                    self._discard(worker)
                else:
                    self._release(worker)
