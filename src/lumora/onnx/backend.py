"""Implements `onnx.backend.base.Backend`, the interface that ONNX's test runner uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper
from onnx.backend import base

import lumora as lm
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.model import Model, Outputs, load
from lumora.onnx.parsing import opsets_of
from lumora.onnx.table import OLDEST_OPSET


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> Outputs:
        """Takes a list of inputs, a dictionary of them, or one array. Returns NumPy arrays."""
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        outputs = self.model(*given, **kwargs)
        return Outputs(map(_to_numpy, outputs), outputs.keys())


class Backend(base.Backend):
    """`device` is "CPU", "CUDA" or any of `lm.devices()`. Other settings are those of `load`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        status = lm.devices().get(_device_name(device))
        return status is not None and status.usable

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        # ONNX's test runner passes its tolerances along.
        settings = {name: x for name, x in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(load(_upgrade_opset(model), device=_device_name(device), **settings))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> Outputs:
        """Runs one node, in the opset `opset_version` or the newest. Output types are inferred."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise lm.LumoraError(f"the node takes {names}, but {len(inputs)} inputs are given")
            inputs = dict(zip(names, inputs, strict=True))
        declared = [helper.make_value_info(name, _type_proto(x)) for name, x in inputs.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.pop("opset_version", defs.onnx_opset_version())
        graph = helper.make_graph([node], "node", declared, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **kwargs).run(inputs)


def _device_name(name: str) -> str:
    return name.lower().removesuffix(":0")


def _type_proto(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_proto(value[0] if value else np.float32(0)))
    return helper.make_tensor_type_proto(numpy_helper.from_array(np.asarray(value)).data_type, None)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [np.asarray(item) for item in value]
    return None if value is None else np.asarray(value)


def _upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Relabels an older model as opset 11, if none of its operators had changed by then.

    ONNX's node tests declare the opset in which their operator last changed, however old that is.
    """
    version = opsets_of(model.opset_import).get("", OLDEST_OPSET)
    if version >= OLDEST_OPSET or model.functions:
        return model
    for node in model.graph.node:
        if node.domain or not defs.has(node.op_type, OLDEST_OPSET):
            return model
        if defs.get_schema(node.op_type, OLDEST_OPSET).since_version > version:
            return model
    return helper.make_model(model.graph, opset_imports=[helper.make_opsetid("", OLDEST_OPSET)])
