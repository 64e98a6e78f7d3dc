"""The `.lumora` file: graphs, weights, tuning records and side files. It holds no code."""

from lumora.archive.function import Function, Port
from lumora.archive.reading import Archive
from lumora.archive.writing import Program, save

__all__ = ["Archive", "Function", "Port", "Program", "save"]
