"""Writing a graph as an ONNX model, whose dynamic sizes stay dynamic."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from lumora.errors import LumoraError
from lumora.formats.archive.interface import ProgramInterface
from lumora.formats.interchange.onnx_nodes import OnnxBuilder, element_type, value_info
from lumora.formats.interchange.onnx_printer import OnnxPrinter
from lumora.graph.dtypes import Array, raw_bytes
from lumora.graph.index import Var
from lumora.graph.node import Graph
from lumora.storage.atomic import atomic_write

_INLINE_BYTES = 1 << 30  # A protocol buffer holds 2 GB, so larger weights get a file of their own.
_SMALL_BYTES = 1024  # Shapes and axes stay inline even then, since shape inference reads them.
_PAGE_BYTES = 4096  # External tensors start on a page, so that a runtime can map them.
_OPSET, _OPSET_WITH_BITCAST = 18, 26


def write_onnx(interface: ProgramInterface, graph: Graph, sizes: Iterable[Var], path: Path) -> None:
    out = OnnxBuilder({*interface.inputs, *interface.outputs})
    # Each dynamic size is read from the first input that has it.
    size_values: dict[str, str] = {}
    for name, port in interface.inputs.items():
        if port.size:
            size_values[port.size] = out.op("Unsqueeze", name, out.integers([0]))
        for axis, size in enumerate(port.shape):
            if isinstance(size, str) and size not in size_values:
                size_values[size] = out.op("Shape", name, start=axis, end=axis + 1)
    arrays = [name for name, port in interface.inputs.items() if not port.size]
    printer = OnnxPrinter(out, {var: size_values[var.name] for var in sizes})
    results = printer.print_graph(graph, arrays)
    inputs = [value_info(name, x.dtype, x.shape) for name, x in interface.inputs.items()]
    outputs = []
    for (name, port), result in zip(interface.outputs.items(), results, strict=True):
        distinct_name = f"{name}_output" if name in interface.inputs else name
        out.nodes.append(helper.make_node("Identity", [result], [distinct_name]))
        outputs.append(value_info(distinct_name, port.dtype, port.shape))
    opset = [helper.make_opsetid("", _OPSET_WITH_BITCAST if out.uses_bitcast else _OPSET)]
    model = helper.make_model(
        helper.make_graph(out.nodes, "main", inputs, outputs),
        producer_name="lumora",
        opset_imports=opset,
        ir_version=helper.find_min_ir_version_for(opset),
    )
    with atomic_write(path) as new:
        _add_initializers(model.graph.initializer, out.constants, path)
        new.write_bytes(model.SerializeToString())


def _add_initializers(initializers: Any, constants: Mapping[str, Array], path: Path) -> None:
    """A large model's weights go to `PATH.data`, as ONNX's external data."""
    external = []
    is_large = sum(x.nbytes for x in constants.values()) > _INLINE_BYTES
    for name, array in constants.items():
        tensor = initializers.add(name=name, data_type=element_type(array.dtype), dims=array.shape)
        if is_large and array.nbytes > _SMALL_BYTES:
            external.append((tensor, array))
        else:
            tensor.raw_data = bytes(raw_bytes(array))
    if not external:
        return
    data_path = path.with_name(f"{path.name}.data")
    if data_path.exists() and not path.exists():  # A model that was renamed still reads it.
        raise LumoraError(f"exporting would replace {data_path}: move it, or choose another name")
    with atomic_write(data_path) as new, new.open("wb") as file:
        for tensor, array in external:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": data_path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(raw_bytes(array))
            file.write(bytes(-file.tell() % _PAGE_BYTES))
