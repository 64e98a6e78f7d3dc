"""What the models that compile to a single program share."""

from typing import Any

from lumora.models.checks import non_negative
from lumora.models.kinds import Loaded


class OneProgram(Loaded):
    _program: Any
    _typical: tuple[Any, ...]

    def tune(self, seconds: float) -> None:
        """Search for that much longer. The result is remembered."""
        self._program.tune(non_negative("seconds", seconds), *self._typical)

    def report(self) -> Any:
        """What the compiler built."""
        return self._program.report(*self._typical)

    def _prepare(self, program: Any, *typical: Any) -> None:
        self._program, self._typical = program, typical
        program.prepare(*typical)
