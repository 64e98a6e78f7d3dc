"""Small ONNX models, written in ONNX's text form."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from lumora.onnx import load


def model(graph, opset=18, **weights):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>\n'
    parsed = onnx.parser.parse_model(f"{header}main {graph}")
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()]
    parsed.graph.initializer.extend(tensors)
    return parsed


def interpreted(graph, opset=18, dims=None, **weights):
    return load(model(graph, opset, **weights), dims=dims, device="reference")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
