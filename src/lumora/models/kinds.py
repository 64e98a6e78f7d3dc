"""The four kinds of model, and what all loaded models share."""

import os
import shlex
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.source import Source

# The version of a `.lumora` file's side files, settings and weight names. Old ones stay readable.
FILE_LAYOUT = 1


class ModelKind(NamedTuple):
    """`name` is what `.lumora` files store. The other fields are for error messages."""

    name: str
    noun: str
    job: str
    usage: str  # With a placeholder for the model's name.


LANGUAGE = ModelKind(
    "language", "a language model", "generate text", "`lumora generate {} PROMPT` or .generate"
)
ENCODER = ModelKind("encoder", "a text encoder", "embed text", "`lumora embed {} TEXT` or .embed")
CLASSIFIER = ModelKind(
    "classifier",
    "an image classifier",
    "classify images",
    "`lumora classify {} IMAGE` or .classify",
)
DIFFUSION = ModelKind(
    "diffusion", "a diffusion model", "sample images", "lumora.models.load({!r}).sample()"
)


def wrong_kind(source: Source, kind: ModelKind, wanted: ModelKind) -> LumoraError:
    # A diffusion model's usage is Python, and the others' are shell commands.
    usage = kind.usage.format(source.name if kind is DIFFUSION else shlex.quote(source.name))
    return LumoraError(f"{source.name} is {kind.noun}, which cannot {wanted.job}: use {usage}")


class LibraryModel(ABC):
    """The base of whatever `load` returns. Each kind overrides the one job that is its own."""

    kind: ClassVar[ModelKind]

    def __init__(self, source: Source) -> None:
        self._source = source

    @abstractmethod
    def main_graph(self) -> "formats.Exportable":
        """The graph that is exported. It runs without this library."""

    @abstractmethod
    def packed(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        """What a `.lumora` file holds beside the graph: weights by name, settings, and programs.

        Each program is a compiled function with example arguments, whose tuning records to keep.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.lumora` file."""
        weights, settings, programs = self.packed()
        formats.save(
            path,
            {"main": self.main_graph()},
            kind=self.kind.name,
            files=self._source.side_files(),
            settings={"layout": FILE_LAYOUT, **settings},
            weights=weights,
            tuned=[formats.Exportable(function, example) for function, example in programs],
        )

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, LANGUAGE)

    def embed(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, ENCODER)

    def classify(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, CLASSIFIER)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, DIFFUSION)
