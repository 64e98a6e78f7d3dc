"""Which code runs a checkpoint: the library's own architecture, or one from Transformers."""

from lumora.models.architectures import families
from lumora.models.architectures.family import Family
from lumora.models.kinds import LANGUAGE, ModelKind
from lumora.models.layers.config import DecoderConfig
from lumora.models.source import Source


def family_of(source: Source, kind: ModelKind) -> Family:
    is_imported = source.archive or source.is_always_imported
    if not is_imported and (family := families.library_row(source.config, kind)):
        return family
    # A GGUF or `.lumora` file is no checkpoint that Transformers could load.
    if not is_imported and type(source) is not Source:
        return families.find(source.config, kind)
    families.check_importable(source, kind)
    from lumora.models.importing.lookup import imported_family  # The library starts without it.

    return imported_family(source, kind, families.described(source.config))


def decoder_config(source: Source, kind: ModelKind = LANGUAGE) -> DecoderConfig:
    return family_of(source, kind).config(source.config)
