"""Aborting the job, with a reason, when a rank dies, hangs or exits while others wait for it.

The ranks form a ring. Each sends heartbeats to the next and watches the previous one, on a thread
and a communicator of their own.
"""

import os
import sys
import threading
import time
from typing import Any, NoReturn

import numpy as np

from lumora.errors import LumoraError

_DEFAULT_TIMEOUT_SECONDS = 20.0
_GRACE_SECONDS = 5.0  # After an error, the other ranks get this long to report it themselves.
_HEARTBEAT_SECONDS, _POLL_SECONDS = 1.0, 0.05
# A heartbeat has one of these statuses, and the number of collective calls that were finished.
_RUNNING, _EXITING, _CLOSED = range(3)


def _timeout_seconds() -> float:
    text = os.environ.get("LUMORA_RANK_TIMEOUT", "").strip()
    if text and not (text.isdecimal() and int(text) >= 3):
        raise LumoraError(f"LUMORA_RANK_TIMEOUT must be whole seconds, 3 or more, not {text!r}")
    return float(text or _DEFAULT_TIMEOUT_SECONDS)


class Watchdog:
    """`calls_started` and `calls_finished` count the calls that all ranks must make together."""

    def __init__(self, job: Any) -> None:
        self.calls_started = self.calls_finished = 0
        self._job, self._ring, self._timeout = job, job.Dup(), _timeout_seconds()
        self._previous, self._next = (job.rank - 1) % job.size, (job.rank + 1) % job.size
        self._exiting, self._has_failed = threading.Event(), False
        self._sends: list[Any] = []
        self._thread = threading.Thread(target=self._watch, name="lumora-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Called at exit. It waits until every rank is exiting."""
        self._has_failed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception.
        self._exiting.set()
        self._thread.join()

    def _watch(self) -> None:
        received_at, sent_at, exited_at = time.monotonic(), 0.0, None
        barrier, heartbeat = None, np.zeros(2, np.int64)
        while not (barrier and barrier.Test()):
            now = time.monotonic()
            if self._exiting.is_set() and exited_at is None:
                exited_at, sent_at, barrier = now, 0.0, self._ring.Ibarrier()
            if now - sent_at > _HEARTBEAT_SECONDS:
                self._send(_RUNNING if exited_at is None else _EXITING)
                sent_at = now
            while heartbeat[0] != _CLOSED and self._ring.Iprobe(self._previous):
                self._ring.Recv(heartbeat, self._previous)
                received_at = now
            status, calls_finished = heartbeat
            if now - received_at > self._timeout:
                self._abort(f"rank {self._previous} has not answered for {self._timeout:g} s")
            if status == _EXITING and calls_finished < self.calls_started and exited_at is None:
                self._abort(f"rank {self._previous} has ended, while the others have work for it")
            if exited_at is not None and self._has_failed and now - exited_at > _GRACE_SECONDS:
                self._abort(f"rank {self._job.rank} has ended with an error")
            time.sleep(_POLL_SECONDS)
        self._send(_CLOSED)  # MPI requires every message to be received before it is finalised.
        while heartbeat[0] != _CLOSED:
            self._ring.Recv(heartbeat, self._previous)
        for request in self._sends:
            request.Wait()

    def _send(self, status: int) -> None:
        heartbeat = np.array([status, self.calls_finished], np.int64)
        self._sends = [request for request in self._sends if not request.Test()]
        self._sends.append(self._ring.Isend(heartbeat, self._next))

    def _abort(self, problem: str) -> NoReturn:
        print(f"lumora: {problem}, so the job is stopped", file=sys.stderr, flush=True)
        time.sleep(0.2)  # On an abort, the launcher drops output that it has not yet forwarded.
        threading.Timer(2, os._exit, [1]).start()  # `Abort` may hang if the launcher is gone.
        self._job.Abort(1)
        os._exit(1)
