"""What the models that compile to a single program share."""

from typing import Any, ClassVar

from lumora.models.checkpoints.source import Ports
from lumora.models.checkpoints.weights import Weights
from lumora.models.checks import non_negative
from lumora.models.kinds import Loaded


class OneProgram(Loaded):
    _program: Any
    _typical: tuple[Any, ...]
    _weights: Weights
    _ports: Ports  # Of the graph that is exported.
    _batch: ClassVar[str | None] = None  # Its dimension whose rows are independent.

    @property
    def memory_bytes(self) -> int:
        """Its weights and its scratch memory."""
        return sum(x.nbytes for x in self._weights.viewed.values()) + self.report().scratch_bytes

    def tune(self, seconds: float) -> None:
        """Search for that much longer. The result is remembered."""
        self._program.tune(non_negative("seconds", seconds), *self._typical)

    def report(self) -> Any:
        """What the compiler built."""
        return self._program.report(*self._typical)

    def _prepare(self, program: Any, *typical: Any) -> None:
        self._program, self._typical = program, typical
        self._source.check_ports(self._ports)
        program.prepare(*typical)
        self._source.check_all_read()

    def _exported(self) -> Any:
        return self._program

    def _defaults(self) -> dict[str, Any]:
        """The options that an exported file keeps."""
        return {}
