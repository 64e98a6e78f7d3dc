"""Which code runs a checkpoint: the library's own architecture, or one from Transformers."""

from lumora.models.architectures import families
from lumora.models.architectures.family import Family
from lumora.models.kinds import LANGUAGE, ModelKind
from lumora.models.layers.config import DecoderConfig
from lumora.models.source import Source


def family_of(source: Source, kind: ModelKind) -> Family:
    is_imported = source.archive or source.is_always_imported
    if not is_imported and (family := families.builtin_family(source.config, kind)):
        return family
    # Transformers cannot load a GGUF or `.lumora` file, so there is no fallback for those.
    if not is_imported and type(source) is not Source:
        return families.find(source.config, kind)
    families.check_importable(source, kind)
    from lumora.models.importing.lookup import imported_family  # Lazy, to keep start-up short.

    return imported_family(source, kind, families.architecture_name(source.config))


def decoder_config(source: Source, kind: ModelKind = LANGUAGE) -> DecoderConfig:
    return family_of(source, kind).config(source.config)
