"""Run ONNX models."""

from importlib.util import find_spec

from lumora.errors import LumoraError

if find_spec("onnx") is None:
    raise LumoraError("ONNX models need the onnx package: run `pip install 'lumora[onnx]'`")

from lumora.onnx.backend import Backend
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.model import Model, Outputs, load

__all__ = ["Backend", "Model", "Outputs", "UnsupportedError", "load"]
