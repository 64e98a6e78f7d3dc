"""A traced function as an ONNX model. Its open sizes stay open."""

from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from lumora.errors import LumoraError
from lumora.formats.interchange.onnx_nodes import Nodes, declared, element
from lumora.formats.interchange.onnx_printer import Printer
from lumora.formats.interchange.tracing import Traced
from lumora.graph.dtypes import raw_bytes
from lumora.storage import atomic_write

_INLINE_BYTES = 1 << 30  # A protocol buffer holds 2 GB, so larger weights get a file of their own.
_OPSETS = {False: 18, True: 26}  # Reading a float's bits came late.


def write_onnx(traced: Traced, path: Path) -> None:
    graph, nodes = traced.graph, Nodes({*traced.inputs, *traced.outputs})
    sizes: dict[Any, str] = {}
    for name, port in traced.inputs.items():
        if port.size:
            sizes[port.size] = nodes.op("Unsqueeze", name, nodes.integers([0]))
        for axis, size in enumerate(port.shape):
            if isinstance(size, str) and size not in sizes:
                sizes[size] = nodes.op("Shape", name, start=axis, end=axis + 1)
    arrays = [name for name, port in traced.inputs.items() if not port.size]
    printer = Printer(nodes, {var: sizes[var.name] for var in traced.sizes})
    results = printer.run(graph.outputs, dict(zip(graph.inputs, arrays, strict=True)))
    names = {var.index: var.name for var in traced.sizes}
    inputs = [declared(name, x.dtype, x.shape) for name, x in traced.inputs.items()]
    outputs = []
    for name, result, x in zip(traced.outputs, results, graph.outputs, strict=True):
        name += "_output" * (name in traced.inputs)
        nodes.made.append(helper.make_node("Identity", [result], [name]))
        outputs.append(
            declared(name, x.dtype, [n if isinstance(n, int) else names.get(n) for n in x.shape])
        )
    opset = [helper.make_opsetid("", _OPSETS[nodes.reads_bits])]
    model = helper.make_model(
        helper.make_graph(nodes.made, "main", inputs, outputs),
        producer_name="lumora",
        opset_imports=opset,
        ir_version=helper.find_min_ir_version_for(opset),
    )
    with atomic_write(path) as new:
        _add_constants(model, nodes, path)
        new.write_bytes(model.SerializeToString())


def _add_constants(model: Any, nodes: Nodes, path: Path) -> None:
    apart = []
    is_large = sum(x.nbytes for x in nodes.constants.values()) > _INLINE_BYTES
    for name, array in nodes.constants.items():
        tensor = model.graph.initializer.add(
            name=name, data_type=element(array.dtype), dims=array.shape
        )
        if is_large and array.nbytes > 1024:
            apart.append((tensor, array))
        else:
            tensor.raw_data = bytes(raw_bytes(array))
    if apart:
        beside = path.with_name(f"{path.name}.data")
        if beside.exists() and not path.exists():  # A model that was renamed still reads it.
            raise LumoraError(f"exporting would replace {beside}: move it, or choose another name")
        with atomic_write(beside) as new, new.open("wb") as file:
            for tensor, array in apart:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"location": beside.name, "offset": file.tell(), "length": array.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(raw_bytes(array))
                file.write(bytes(-file.tell() % 4096))
