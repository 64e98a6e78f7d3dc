"""Collects a model's unsupported operators and features into one error, with advice for each."""

from collections import defaultdict

import onnx
from onnx import defs

from lumora.onnx.dtypes import UnsupportedError

REWRITE = "export the model without it, or replace the node with operators that are supported"
_SPLIT = "cut the model there with onnx.utils.extract_model, and compute that part outside it"
_UPGRADE = "convert the model to a later opset with onnx.version_converter"
_ADVICE_BY_DOMAIN = {
    "com.microsoft": "load the model as it was before ONNX Runtime optimised or quantised it",
    "com.microsoft.nchwc": "its layout is for one processor, so save the model from ONNX Runtime "
    "at the level ORT_ENABLE_EXTENDED",
}


class Refusals:
    def __init__(self) -> None:
        # For each problem and its advice, the nodes that have it, in order and once each.
        self._nodes = defaultdict[tuple[str, str], dict[str, None]](dict)

    def add_operator(self, node: onnx.NodeProto, name: str, opset: int | None = None) -> None:
        """`opset` is given if the operator is unknown in it."""
        if opset is not None and defs.has(node.op_type, name.rpartition(".")[0]):
            self._add(node, f"{name} in opset {opset}", _UPGRADE)
        else:
            self._add(node, name, _ADVICE_BY_DOMAIN.get(node.domain, _SPLIT))

    def add_feature(self, node: onnx.NodeProto, feature: str) -> None:
        self._add(node, feature, REWRITE)

    def _add(self, node: onnx.NodeProto, problem: str, advice: str) -> None:
        result = next(filter(None, node.output), "")
        where = f"node {node.name!r}" if node.name else f"the node that gives {result!r}"
        self._nodes[problem, advice][where] = None

    def raise_if_any(self) -> None:
        lines = []
        for (problem, advice), (first, *others) in sorted(self._nodes.items()):
            more = f" and {len(others)} more" if others else ""
            lines.append(f"{problem}, at {first}{more}: {advice}")
        self._nodes.clear()
        if lines:
            separator = "\n  " if len(lines) > 1 else " "
            raise UnsupportedError(separator.join(["not supported:", *lines]))
