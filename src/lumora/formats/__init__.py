"""The files that Lumora reads and writes: `.lumora`, safetensors, ONNX and StableHLO."""

from lumora.formats import interchange, safetensors_layout
from lumora.formats.archive import Archive, Exportable, Function, Port, save
from lumora.formats.named_sizes import NamedSizes, batch_name, checked_dims, size_place
from lumora.formats.source_lines import SourceLines

__all__ = [
    "Archive",
    "Exportable",
    "Function",
    "NamedSizes",
    "Port",
    "SourceLines",
    "batch_name",
    "checked_dims",
    "interchange",
    "safetensors_layout",
    "save",
    "size_place",
]
