"""Hands jobs to worker processes one at a time, and replaces a worker that crashes or hangs.

A worker first sends its machine and its jobs' names. It then answers each name with a result.
"""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe
from typing import Any

from results import Results

POLL_SECONDS = 0.2
EXIT_SECONDS = 2  # A process that is stuck in the driver may never end, so no wait is endless.
LOG_BYTES = 20_000


class OutOfTimeError(Exception):
    """The suite's time has run out. No job is to blame."""


class WorkerLostError(Exception):
    """The worker crashed or hung. Its one argument is the result to record."""


class Worker:
    def __init__(self, command: Sequence[str], environment: dict[str, str]) -> None:
        self.pipe, theirs = Pipe()
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()

    def ask(self, job: Any, seconds: float, stop: threading.Event) -> Any:
        """The result of a job, or with None the worker's first message."""
        limit = time.monotonic() + seconds
        try:
            if job is not None:
                self.log.truncate(0)
                self.pipe.send(job)
            while not self.pipe.poll(POLL_SECONDS):
                if stop.is_set():
                    raise OutOfTimeError
                if self.process.poll() is not None:  # A child of its own still holds the pipe.
                    raise EOFError
                if time.monotonic() > limit:
                    self.process.send_signal(signal.SIGABRT)  # It prints where it is.
                    self._wait()
                    raise self._lost("hung", f"no result after {seconds:.0f} s")
            return self.pipe.recv()
        except (EOFError, OSError):
            status = self._wait() or 0
            reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise self._lost("crashed", str(reason)) from None

    def _lost(self, outcome: str, reason: str) -> WorkerLostError:
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - LOG_BYTES, 0))
        log = self.log.read().decode(errors="replace")
        return WorkerLostError({"outcome": outcome, "reason": reason, "log": log})

    def _wait(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)
        return self.process.returncode

    def close(self) -> None:
        if self.pipe.closed:  # By now its process id may be another's.
            return
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._wait()
        self.pipe.close()
        self.log.close()


@dataclass
class Suite:
    """Jobs that one command's workers run, in the order in which the first of them lists them."""

    name: str
    command: Sequence[str]
    environment: dict[str, str]
    results: Results
    job_seconds: float
    is_wanted: Callable[[str], bool] = bool  # Of a job's name.
    _is_listed: bool = False  # Whether a worker has sent the jobs' names.
    _queue: deque[str] = field(default_factory=deque)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin(self) -> bool:
        """False if its workers have already failed to start."""
        if not self._is_listed:
            if self.results.has_failed(self.name, self._start_name):
                return False
            self.results.begin(self.name, self._start_name)
        return True

    @property
    def _has_work(self) -> bool:
        with self._lock:
            return bool(self._queue) or not self._is_listed

    @property
    def _start_name(self) -> str:
        return f"starting the {self.name}"

    def fill_slot(self, stop: threading.Event) -> None:
        """Start one worker after another, for as long as there is work."""
        while not stop.is_set() and self._has_work:
            worker = Worker(self.command, self.environment)
            try:
                # Imports from a cold disk are slow, so only the suite's time limits a start.
                self._note_jobs(worker.ask(None, float("inf"), stop))
                self._run_jobs(worker, stop)
            except WorkerLostError as error:
                self._note_failed_start(error.args[0])
                return
            except OutOfTimeError:
                return
            finally:
                self._release(worker)

    def _note_jobs(self, greeting: dict[str, Any]) -> None:
        with self._lock:
            if self._is_listed:
                return
            names = list(filter(self.is_wanted, greeting["jobs"]))
            self._queue.extend(names)
            self._is_listed = True
            self.results.withdraw(self.name, self._start_name)
            self.results.expect(self.name, names, greeting["machine"])
            for name, result in greeting.get("broken", {}).items():
                self.results.add(self.name, name, result)

    def _note_failed_start(self, result: dict[str, Any]) -> None:
        last_line = result["log"].strip().rpartition("\n")[2]
        failure = result | {"outcome": "failed", "reason": last_line or result["reason"]}
        with self._lock:
            if not self.results.has_failed(self.name, self._start_name):
                self.results.add(self.name, self._start_name, failure)

    def _run_jobs(self, worker: Worker, stop: threading.Event) -> None:
        """Returns when no job is left, or when this worker must be replaced."""
        while not stop.is_set() and (name := self._next_job()):
            try:
                result = self._ask(worker, name, self.job_seconds, stop)
            except OutOfTimeError:
                self._queue.append(name)  # Last, in case it is the job that used the time up.
                raise
            if self._record(name, result):
                return

    def _next_job(self) -> str | None:
        with self._lock:
            if not self._queue:
                return None
            name = self._queue.popleft()
        self.results.begin(self.name, name)
        return name

    def _ask(self, worker: Worker, job: Any, limit: float, stop: threading.Event) -> dict[str, Any]:
        start = time.monotonic()
        try:
            result = worker.ask(job, limit, stop)
        except WorkerLostError as error:
            result = error.args[0] | {"is_spent": True}
        return result | {"seconds": round(time.monotonic() - start, 1)}

    def _record(self, name: str, result: dict[str, Any]) -> bool:
        """Gives whether the job's worker must be replaced."""
        is_spent = result.pop("is_spent", False)
        self.results.add(self.name, name, result)
        return is_spent

    def _release(self, worker: Worker) -> None:
        worker.close()


@contextmanager
def threads(count: int, until: float) -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """Threads to watch workers with, and an event that is set at that time or on leaving."""
    stop = threading.Event()
    timer = threading.Timer(until - time.monotonic(), stop.set)
    with ThreadPoolExecutor(count) as pool:
        try:
            timer.start()
            yield pool, stop
        finally:
            timer.cancel()
            stop.set()


def run_together(suites: Sequence[Suite], workers: int, until: float) -> None:
    """Run jobs until none is left, or until that time. A later call goes on from there.

    The suites share the workers equally, and one that ends leaves its workers to the others.
    """
    suites = [suite for suite in suites if suite.begin()]
    if time.monotonic() >= until:
        return
    with threads(workers, until) as (pool, stop):

        def fill_slot(slot: int) -> None:
            for i in range(len(suites)):
                suites[(slot + i) % len(suites)].fill_slot(stop)

        list(pool.map(fill_slot, range(workers)))
