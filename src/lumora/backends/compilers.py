"""Running one of the system's compilers."""

import subprocess
from typing import NamedTuple

from lumora.errors import LumoraError


class Compiler(NamedTuple):
    """`name` is what the user called it. The remedies are for when it is absent, or fails."""

    language: str
    name: str
    command: list[str]
    if_absent: str
    if_failing: str

    def run(self, arguments: list[str], source: str = "") -> str:
        try:
            done = subprocess.run(
                self.command + arguments,
                input=source,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            problem = f"no {self.language} compiler: {self.name!r} was not found"
            raise LumoraError(f"{problem}. {self.if_absent}") from error
        if done.returncode:
            complaints = [line for line in done.stderr.splitlines() if "error" in line]
            reason = (complaints or done.stderr.splitlines() or [f"status {done.returncode}"])[0]
            problem = f"the {self.language} compiler {self.name!r} failed ({reason})"
            raise LumoraError(f"{problem}: {self.if_failing}")
        return done.stdout
