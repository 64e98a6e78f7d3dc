"""Runs a C or C++ compiler as a subprocess, and turns its failures into one-line errors."""

import signal
import subprocess
from typing import NamedTuple

from lumora.errors import LumoraError


class Compiler(NamedTuple):
    language: str
    name: str  # As the user gave it, in CC or CXX.
    command: list[str]
    if_absent: str  # What the error advises if the compiler is not installed.
    if_failing: str  # What it advises if the compiler rejects the source.

    def run(self, arguments: list[str], source: str = "") -> str:
        """Pipes `source` to the compiler, and returns what it prints."""
        command, label = self.command + arguments, f"{self.language} compiler"
        try:
            done = subprocess.run(
                command, input=source, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            message = f"no {label}: {self.name!r} was not found. {self.if_absent}"
            raise LumoraError(message) from error
        if done.returncode == -signal.SIGINT:  # Python raises this only in the main thread.
            raise KeyboardInterrupt
        if done.returncode:
            reason = first_error(done.stderr, f"status {done.returncode}")
            raise LumoraError(f"the {label} {self.name!r} failed ({reason}): {self.if_failing}")
        return done.stdout


def first_error(log: str, default: str) -> str:
    """The line of a compiler's log that best explains why it failed."""
    lines = log.splitlines() or [default]
    return next((line for line in lines if "error" in line), lines[0])
