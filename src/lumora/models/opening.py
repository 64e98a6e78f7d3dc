"""From a model's name to its files, and what kind of model they hold. No weight is fetched."""

import os
from typing import TypeAlias

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.gguf.files import locate
from lumora.models.kinds import LANGUAGE, ModelKind, wrong_kind
from lumora.models.source import Source

ModelName: TypeAlias = "str | os.PathLike[str] | formats.Archive | Source"
_LUMORA_MARK = b'"format":"lumora"'  # It is within the first 64 bytes of every `.lumora` file.


def kind_of(name_or_path: ModelName) -> ModelKind:
    """Which kind of model `load` would return."""
    return families.kind_of(open_source(name_or_path).config)


def check_language_model(name_or_path: ModelName, *, images: bool = False) -> None:
    """Raises unless this names a supported language model, which takes images if `images`."""
    source = open_source(name_or_path)
    config = families.configure(require_kind(source, LANGUAGE).config)
    if images:
        families.require_images(config, source.name)


def open_source(name: ModelName) -> Source:
    """The readers of `.lumora` and GGUF files are imported only for such a file."""
    if isinstance(name, Source):
        return name
    if not isinstance(name, str | os.PathLike) or _is_lumora_file(name):
        from lumora.models.packed.source import PackedSource

        return PackedSource(name if isinstance(name, formats.Archive) else formats.Archive(name))
    if shards := locate(name):
        from lumora.models.gguf.source import GgufSource

        return GgufSource(name, shards)
    if os.path.isfile(os.path.expanduser(name)):
        raise LumoraError(
            f"{os.fspath(name)} is a file, but not a GGUF or .lumora file: "
            "give the folder that holds config.json and model.safetensors"
        )
    return Source(name)


def require_kind(source: Source, wanted: ModelKind) -> Source:
    """Refuses a checkpoint of another kind. An unknown type is left to `families.find`."""
    found = families.kind_of(source.config, default=wanted)
    if found is not wanted:
        if found is LANGUAGE:
            families.find(source.config, LANGUAGE)  # Never suggest a job that would fail too.
        raise wrong_kind(source, found, wanted)
    if wanted is not LANGUAGE and source.has_adapter_files:
        raise LumoraError(
            f"{source.name} holds an adapter, and only language models take one: merge it with "
            "PEFT's merge_and_unload, or move adapter_config.json away to use the model without it"
        )
    return source


def _is_lumora_file(name: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(name)
    if path.endswith(".lumora"):
        return not os.path.isdir(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return _LUMORA_MARK in file.read(64)
