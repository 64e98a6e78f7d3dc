"""The `.lumora` file: graphs, weights, tuning records and side files. It holds no code."""

from lumora.formats.archive.function import Function, Port
from lumora.formats.archive.reading import Archive
from lumora.formats.archive.writing import Exportable, save

__all__ = ["Archive", "Exportable", "Function", "Port", "save"]
