"""Runs the benchmark in a process of its own, so that a candidate may crash or hang safely."""

import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from lumora.errors import LumoraError

SETUP_SECONDS = 120  # To make a region's inputs and its float64 reference.


class MeasurementError(LumoraError):
    """Nothing can be measured, and no candidate is to blame."""


class Sandbox:
    """The process holds `make(*problem)` for one problem at a time, and restarts when it must."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make
        self._process: subprocess.Popen[bytes] | None = None
        self._problem: tuple[Any, ...] | None = None

    def ask(self, problem: tuple[Any, ...], timeout: float, method: str, *args: Any) -> Any:
        """Call a method of `make(*problem)`. None if that fails, crashes or hangs."""
        if self._process is None:
            self._start()
        setup = self._make, *problem
        if problem is not self._problem and not self._exchange(SETUP_SECONDS, "setup", setup):
            raise MeasurementError("the measuring process failed: LUMORA_DEBUG=1 shows why")
        self._problem = problem
        return self._exchange(timeout, method, args)

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
        # BLAS threads that spin after a reference is computed would disturb the timings.
        extra = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        is_debugging = os.environ.get("LUMORA_DEBUG", "0").strip("0")
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stderr=None if is_debugging else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | extra,
                start_new_session=True,
            )
        except OSError as error:
            self._pipe.close()
            raise MeasurementError(f"the measuring process cannot start ({error})") from error
        finally:
            theirs.close()

    def _exchange(self, timeout: float, method: str, args: tuple[Any, ...]) -> Any:
        try:
            self._pipe.send((method, args))
            answer = self._pipe.recv() if self._pipe.poll(timeout) else None
        except (EOFError, OSError):
            answer = None
        if answer is None:
            self.close()  # A wrong candidate may have written anywhere.
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
        self._process = self._problem = None


def _exit_with_parent(parent: int) -> None:
    """A candidate that hangs never returns to see the pipe close."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def _serve(descriptor: str, parent: str) -> None:
    threading.Thread(target=_exit_with_parent, args=[int(parent)], daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe, benchmark = Connection(int(descriptor)), None
    while True:
        method, args = pipe.recv()
        if method == "setup":
            del benchmark  # This frees its memory before the next one takes more.
            make, *problem = args
            benchmark = make(*problem)
        pipe.send(method == "setup" or getattr(benchmark, method)(*args))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
