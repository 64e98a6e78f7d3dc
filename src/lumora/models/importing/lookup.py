"""Finds an architecture's definition in a `.lumora` file or in the cache, or else traces it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.architectures.family import Family
from lumora.models.checkpoints.weights import Weights
from lumora.models.importing.decoder import ImportedConfig, ImportedDecoder
from lumora.models.importing.definition import Definition, NotImportableError
from lumora.models.importing.networks import ImportedNetwork, ImportedNetworkConfig
from lumora.models.kinds import CLASSIFIER, LANGUAGE, SPEECH, ModelKind
from lumora.models.source import Source
from lumora.models.vision.preprocessing import ImagePreprocessor
from lumora.storage import SourceArray, cache_entry, code_version, digest

_CACHE_FOLDER = "imported"


def imported_family(source: Source, kind: ModelKind, described: str) -> Family:
    """A `Family` for an architecture that the library lacks. `described` names it in errors."""
    try:
        definition = (
            Definition.read(source.archive) if source.archive else _traced(source, kind, described)
        )
        source.definition = definition.exportable, definition.settings.values
        if kind in (LANGUAGE, SPEECH):
            config = ImportedConfig(definition)
            return Family(kind, lambda _: config, ImportedDecoder, [])
    except NotImportableError as error:
        raise _refusal(source, described, error) from error
    return Family(kind, lambda _: ImportedNetworkConfig(definition), ImportedNetwork, [])


def _refusal(source: Source, described: str, error: NotImportableError) -> LumoraError:
    return LumoraError(
        f"{source.config.path}: the architecture {described} cannot be imported from Transformers, "
        f'since {error}: load it in PyTorch, and use torch.compile(model, backend="lumora")'
    )


def _traced(source: Source, kind: ModelKind, described: str) -> Definition:
    """Only config.json is needed, so a model is refused before its weights are downloaded."""
    source.config.refuse("quantization_config")
    if kind not in (LANGUAGE, SPEECH) and source.config.get("auto_map"):
        # Embedders often change a known architecture's attention in code of their own.
        raise NotImportableError("it needs the checkpoint's own Python, which is never run")
    try:
        versions = metadata.version("transformers"), metadata.version("torch")
    except metadata.PackageNotFoundError as error:
        raise LumoraError(
            f"{source.config.path}: the architecture {described} is not in Lumora's own library, "
            "and is imported from Transformers: run `pip install torch transformers`"
        ) from error
    image_size = None
    if kind is CLASSIFIER:
        image_size = ImagePreprocessor(source).shape[1:]
    key = digest(
        code_version("models/importing", "torch", "ops"),
        versions,
        kind.name,
        source.config.values,
        image_size,
    )

    def trace(path: Path) -> None:
        from lumora.models.importing.tracing.tracer import trace_definition

        trace_definition(source.folder, kind, image_size, path)

    definition = Definition.read(_cached(key, trace))
    source.convert_weights = partial(_converted, source, kind, definition, key, described)
    return definition


def _converted(
    source: Source,
    kind: ModelKind,
    definition: Definition,
    key: str,
    described: str,
    stored: Weights,
) -> Weights:
    """The checkpoint's tensors under the definition's names. Few, if any, have to be copied."""

    def match(path: Path) -> None:
        from lumora.models.importing.tracing.matching import match_weights

        try:
            match_weights(source, kind, definition, stored, path)
        except NotImportableError as error:
            raise _refusal(source, described, error) from error

    contents = [(name, SourceArray(x).key) for name, x in stored.raw().items()]
    archive, arrays, shapes = _cached(digest(key, contents), match), {}, stored.shapes()
    for name, (tensor, is_transposed) in archive.settings["stored"].items():
        array = stored.view(tensor, shapes[tensor])
        arrays[name] = array.T if is_transposed else array.reshape(definition.shapes[name])
    return _NamedArrays(arrays | archive.weights, archive.settings["is_narrowed"])


class _NamedArrays(Weights):
    def __init__(self, arrays: dict[str, NDArray[Any]], is_narrowed: bool) -> None:
        self._arrays, self.viewed, self.is_narrowed = arrays, {}, is_narrowed

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def view(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        return self.viewed.setdefault(name, self._arrays[name])


def _cached(key: str, write: Callable[[Path], None]) -> "formats.Archive":
    """A `.lumora` file has its own checksum, so a damaged entry is noticed and rebuilt."""
    path = cache_entry(_CACHE_FOLDER, key, ".lumora")
    with suppress(LumoraError):
        return formats.Archive(path)
    write(path)
    return formats.Archive(path)
