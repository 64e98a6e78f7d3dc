"""The `.lumora` file: graphs, weights, tuning records and side files. It holds no code.

Writing goes through `tracing`, `encoding` and `writing`, and reading through `reading`, `decoding`
and `function`. `container` holds the bytes. docs/export.md describes the format.
"""

from lumora.formats.archive.function import LoadedFunction
from lumora.formats.archive.interface import Port
from lumora.formats.archive.reading import Archive
from lumora.formats.archive.tracing import Exportable
from lumora.formats.archive.writing import save

__all__ = ["Archive", "Exportable", "LoadedFunction", "Port", "save"]
