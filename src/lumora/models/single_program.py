"""The base of encoders, classifiers and diffusion models, which each compile to one program."""

from typing import Any

from lumora import formats
from lumora.models.checkpoints.weights import Weights
from lumora.models.checks import non_negative
from lumora.models.kinds import LibraryModel
from lumora.models.source import Signature, Source


class SingleProgramModel(LibraryModel):
    def __init__(
        self,
        source: Source,
        weights: Weights,
        program: Any,
        example: tuple[Any, ...],
        signature: Signature,
        *,
        exported: Any = None,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        """Compiles `program` for the `example` arguments.

        The rest describes a `.lumora` file: the shapes of its graph's inputs and then outputs, the
        graph itself if that is not `program`, and the options that it stores as its defaults.
        """
        super().__init__(source)
        self._weights, self._defaults = weights, defaults or {}
        self._program, self._example, self._signature = program, example, signature
        self._exported = exported or program
        source.check_signature(signature)
        program.prepare(*example)
        source.check_all_read()

    @property
    def memory_bytes(self) -> int:
        """Its weights and its scratch memory."""
        return sum(x.nbytes for x in self._weights.viewed.values()) + self.report().scratch_bytes

    def tune(self, seconds: float) -> None:
        """Autotune for that much longer. The result is cached."""
        self._program.tune(non_negative("seconds", seconds), *self._example)

    def report(self) -> Any:
        """What the compiler built."""
        return self._program.report(*self._example)

    def main_graph(self) -> "formats.Exportable":

        names, count = list(self._signature), len(self._example)
        batch = "batch" if "batch" in self._signature[names[0]] else None
        return formats.Exportable(
            self._exported, self._example, batch, names[:count], names[count:]
        )

    def packed(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        programs = [] if self._exported is self._program else [(self._program, self._example)]
        return self._weights.viewed, {"defaults": self._defaults}, programs
