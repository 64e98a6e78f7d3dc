"""An ONNX model is reported by its nodes' operators and names."""

import numpy as np
from onnx import TensorProto, helper

import lumora.onnx


def test_nodes_are_named_by_operator_and_name(tmp_path):
    nodes = [
        helper.make_node("Sin", ["x"], ["y"], name="/block/Sin"),
        helper.make_node("Sqrt", ["y"], ["z"]),
    ]
    x, z = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]) for name in "xz")
    model = helper.make_model(helper.make_graph(nodes, "main", [x], [z]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    loaded = lumora.onnx.load(tmp_path / "model.onnx", device="reference")
    graph = loaded.report(np.ones(4, np.float32)).graph
    lines = {node.op: node.line for node in graph.nodes() if node.inputs}
    assert lines == {"sin": "Sin '/block/Sin'", "sqrt": "Sqrt"}
