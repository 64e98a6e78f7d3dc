"""Runs the benchmark in a process of its own, so that a candidate may crash or hang safely."""

import os
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from lumora.compiler.processes import exit_with_parent, start_module
from lumora.errors import LumoraError

SETUP_SECONDS = 120  # To make a benchmark's inputs.


class MeasurementError(LumoraError):
    """Nothing can be measured, and no candidate is to blame."""


class Sandbox:
    """The process holds one benchmark at a time, and restarts when it must.

    A `problem` is a function that makes the benchmark, and that can be pickled.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._problem: Callable[[], Any] | None = None
        self._is_setting_up = False

    def prepare(self, problem: Callable[[], Any]) -> None:
        """Has the process start and make this benchmark, and does not wait for it."""
        if problem is not self._problem:
            self._finish_setup()
            if self._process is None:
                self._start()
            self._send("setup", problem)
            self._problem, self._is_setting_up = problem, True

    def ask(self, problem: Callable[[], Any], timeout: float, method: str, *args: Any) -> Any:
        """Call a method of `problem()`. None if that fails, crashes or hangs."""
        self.prepare(problem)
        if not self._finish_setup():
            raise MeasurementError("the measuring process failed: LUMORA_DEBUG=1 shows why")
        self._send(method, args)
        return self._receive(timeout)

    def _finish_setup(self) -> bool:
        was_setting_up, self._is_setting_up = self._is_setting_up, False
        return not was_setting_up or bool(self._receive(SETUP_SECONDS))

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        is_debugging = os.environ.get("LUMORA_DEBUG", "0").strip("0")
        try:
            self._process = start_module(
                __name__,
                str(theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stderr=None if is_debugging else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        except OSError as error:
            self._pipe.close()
            raise MeasurementError(f"the measuring process cannot start ({error})") from error
        finally:
            theirs.close()

    def _send(self, method: str, payload: Any) -> None:
        with suppress(OSError):  # If the process has died, waiting for its answer shows that.
            self._pipe.send((method, payload))

    def _receive(self, timeout: float) -> Any:
        try:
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
        self._is_setting_up = False


def _serve(parent: str, descriptor: str) -> None:
    exit_with_parent(int(parent))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe, benchmark = Connection(int(descriptor)), None
    while True:
        method, args = pipe.recv()
        if method == "setup":
            del benchmark  # This frees its memory before the next one takes more.
            benchmark = args()
        pipe.send(method == "setup" or getattr(benchmark, method)(*args))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
