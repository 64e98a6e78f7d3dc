"""Prepares an ONNX model for `lumora.export`, as one program with named inputs and outputs."""

from collections.abc import Hashable
from typing import Any

import numpy as np

import lumora as lm
from lumora.errors import LumoraError, ShapeError
from lumora.formats import Exportable, NamedSizes, SourceLines
from lumora.onnx.dtypes import NARROW_DTYPES, UnsupportedError
from lumora.onnx.inputs import ModelInput, bind_arguments
from lumora.onnx.main_graph import MainGraph, SpecialisationError


def export_graph(
    graph: MainGraph, dims: Any, batch: str | None, call: tuple[Any, Any], **options: Any
) -> Exportable:
    """See `to_exportable`. `options` are those of `lm.compile`."""
    example = bind_arguments(graph.inputs, *call) if any(call) else {}
    inputs = {name: x for name, x in graph.inputs.items() if x.is_required or name in example}
    shapes = {name: _axis_labels(x, example.get(name)) for name, x in inputs.items()}
    # A `Dim` with the default buckets counts as a plain bound.
    known = {name: x.max if x == lm.Dim(name, x.max) else x for name, x in graph.dims.items()}
    sizes = NamedSizes(shapes, known, dims, batch)
    if not example:
        sizes.refuse_unbounded()
    placeholders, dynamic = {}, {}
    for name, labels in shapes.items():
        dynamic[name] = {axis: sizes.dims[n] for axis, n in enumerate(labels) if n in sizes.dims}
        largest: Any = [sizes.dims[n].max if n in sizes.dims else n for n in labels]
        shape = example[name].shape if example else largest
        placeholders[name] = np.broadcast_to(np.zeros((), inputs[name].dtype), shape)

    def function(**given: Any) -> dict[str, Any]:
        # If the model mixes the rows of a batch, the error names the ONNX node that does so.
        on_node = SourceLines().attribute if sizes.batch else None
        try:
            results = dict(zip(graph.output_names, graph.trace(given, on_node), strict=True))
        except SpecialisationError as need:
            problem = f"a shape or a loop depends on the values in {', '.join(sorted(need.names))}"
            raise ShapeError(f"{problem}: make those constants of the model") from None
        for name, result in results.items():
            if isinstance(result, dict):  # Its key is a narrow type.
                raise UnsupportedError(f"a file cannot give {name!r} as {next(iter(result))}")
        return results

    compiled = lm.compile(function, dynamic={"given": dynamic}, **options)
    return Exportable(compiled, (), sizes.batch, kwargs=placeholders, is_imported=True)


def _axis_labels(declared: ModelInput, example: Any) -> list[Hashable]:
    """Each axis's size or name. A dynamic axis with no name is labelled `(input, axis)`."""
    if declared.is_sequence or declared.dtype in NARROW_DTYPES:
        raise UnsupportedError(f"a file cannot take {declared.name!r}, which is {declared}")
    if declared.shape is None and example is None:
        raise LumoraError(f"the input {declared.name!r} has no shape: give lm.export an example")
    shape = [None] * example.ndim if declared.shape is None else declared.shape
    return [(declared.name, axis) if n is None else n for axis, n in enumerate(shape)]
