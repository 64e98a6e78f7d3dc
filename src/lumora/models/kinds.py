"""The kinds of model, and the base classes of what `load` returns."""

import os
import shlex
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.checkpoints.weights import Weights
from lumora.models.checks import non_negative
from lumora.models.source import Signature, Source

# The version of a `.lumora` file's side files, settings and weight names. Old ones stay readable.
FILE_LAYOUT = 1
MAX_CALL_ROWS = 64  # Texts or images in one call of an encoder or a classifier.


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
TEXT_CLASSIFIER = ModelKind(
    "text_classifier",
    "a text classifier or reranker",
    "classify or rerank texts",
    "`lumora classify {} TEXT`, `lumora rerank`, .classify or .rerank",
)
SPEECH = ModelKind(
    "speech",
    "a speech recogniser",
    "transcribe speech",
    "`lumora transcribe {} AUDIO` or .transcribe",
)
DIFFUSION = ModelKind(
    "diffusion", "a diffusion model", "sample images", "lumora.models.load({!r}).sample()"
)
KINDS = LANGUAGE, ENCODER, CLASSIFIER, TEXT_CLASSIFIER, SPEECH, DIFFUSION


def wrong_kind(source: Source, kind: ModelKind, wanted: ModelKind) -> LumoraError:
    # A diffusion model's usage is Python, and the others' are shell commands.
    usage = kind.usage.format(source.name if kind is DIFFUSION else shlex.quote(source.name))
    return LumoraError(f"{source.name} is {kind.noun}, which cannot {wanted.job}: use {usage}")


class LibraryModel(ABC):
    """The base of whatever `load` returns. Each kind overrides only its own task's method."""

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
        graphs = {"main": self.main_graph()}
        if self._source.definition:  # With this, the file opens without Transformers or PyTorch.
            exportable, described = self._source.definition
            graphs["definition"], settings = exportable(), settings | {"definition": described}
        formats.save(
            path,
            graphs,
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

    def rerank(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, TEXT_CLASSIFIER)

    def transcribe(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, SPEECH)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        raise wrong_kind(self._source, self.kind, DIFFUSION)


class SingleProgramModel(LibraryModel):
    """The base of encoders, classifiers and diffusion models: each compiles to one program."""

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
        weights.refuse_unread()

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
        # The signature lists the inputs, and then the outputs.
        names, count = list(self._signature), len(self._example)
        batch = "batch" if "batch" in self._signature[names[0]] else None
        return formats.Exportable(
            self._exported, self._example, batch, names[:count], names[count:]
        )

    def packed(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        programs = [] if self._exported is self._program else [(self._program, self._example)]
        return self._weights.viewed, {"defaults": self._defaults}, programs
