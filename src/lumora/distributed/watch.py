"""A job whose rank has died, hangs or has left must end, and say why.

Each rank watches the one before it in a ring, on a thread and a communicator of their own.
"""

import os
import sys
import threading
import time
from typing import Any, NoReturn

import numpy as np

from lumora.errors import LumoraError

_SILENT_SECONDS = 20.0
_GRACE_SECONDS = 5.0  # For the others to report the same error themselves.
_BEAT_SECONDS, _LOOK_SECONDS = 1.0, 0.05
_ALIVE, _LEFT, _LAST = range(3)


def _patience() -> float:
    text = os.environ.get("LUMORA_RANK_TIMEOUT", "").strip()
    if text and not (text.isdecimal() and int(text) >= 3):
        raise LumoraError(f"LUMORA_RANK_TIMEOUT must be whole seconds, 3 or more, not {text!r}")
    return float(text or _SILENT_SECONDS)


class Watch:
    """`begun` and `done` count the calls that all ranks make together."""

    def __init__(self, world: Any) -> None:
        self.begun = self.done = 0
        self._world, self._ring, self._patience = world, world.Dup(), _patience()
        self._before, self._after = ((world.rank + x) % world.size for x in (-1, 1))
        self._leaving, self._has_failed = threading.Event(), False
        self._sent: list[Any] = []
        self._thread = threading.Thread(target=self._watch, name="lumora-watch", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        """Wait until every rank has come to its end."""
        self._has_failed = hasattr(sys, "last_value")
        self._leaving.set()
        self._thread.join()

    def _watch(self) -> None:
        heard, spoken, left_at = time.monotonic(), 0.0, None
        everyone, news = None, np.zeros(2, np.int64)
        while not (everyone and everyone.Test()):
            now = time.monotonic()
            if self._leaving.is_set() and left_at is None:
                left_at, spoken, everyone = now, 0.0, self._ring.Ibarrier()
            if now - spoken > _BEAT_SECONDS:
                self._say(_ALIVE if left_at is None else _LEFT)
                spoken = now
            while news[0] != _LAST and self._ring.Iprobe(self._before):
                self._ring.Recv(news, self._before)
                heard = now
            if now - heard > self._patience:
                self._abort(f"rank {self._before} has not answered for {self._patience:g} s")
            if news[0] == _LEFT and news[1] < self.begun and left_at is None:
                self._abort(f"rank {self._before} has ended, while the others have work for it")
            if left_at is not None and self._has_failed and now - left_at > _GRACE_SECONDS:
                self._abort(f"rank {self._world.rank} has ended with an error")
            time.sleep(_LOOK_SECONDS)
        self._say(_LAST)  # MPI wants every message received before it ends.
        while news[0] != _LAST:
            self._ring.Recv(news, self._before)
        for request in self._sent:
            request.Wait()

    def _say(self, kind: int) -> None:
        self._sent = [request for request in self._sent if not request.Test()]
        self._sent.append(self._ring.Isend(np.array([kind, self.done], np.int64), self._after))

    def _abort(self, problem: str) -> NoReturn:
        print(f"lumora: {problem}, so the job is stopped", file=sys.stderr, flush=True)
        time.sleep(0.2)  # The launcher drops what it has not yet passed on.
        threading.Timer(2, os._exit, [1]).start()  # The launcher may be what is gone.
        self._world.Abort(1)
        os._exit(1)
