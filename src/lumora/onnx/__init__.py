"""Imports ONNX models as compiled functions.

`load` parses a model (`parsing.py`). The first call traces it (`tracing.py`), with a translator
from `operators/` for each node, and `lumora.compile` does the rest.
"""

from importlib.util import find_spec

from lumora.errors import LumoraError

if find_spec("onnx") is None:
    raise LumoraError("ONNX models need the onnx package: run `pip install onnx`")

from lumora.onnx.backend import Backend
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.exporting import to_exportable
from lumora.onnx.model import Model, Outputs, load

__all__ = ["Backend", "Model", "Outputs", "UnsupportedError", "load", "to_exportable"]
