"""Prepares a loaded model for `lumora.export`: one program for all values of its sizes."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

import lumora as lm
from lumora.errors import LumoraError, ShapeError
from lumora.formats import Exportable, NamedSizes, SourceLines
from lumora.graph import equal_sizes
from lumora.onnx.dtypes import NARROW_DTYPES, UnsupportedError
from lumora.onnx.inputs import ModelInput, bind_arguments
from lumora.onnx.main_graph import SpecialisationError
from lumora.onnx.model import Model
from lumora.onnx.trace_state import TraceState


def to_exportable(
    model: Model, dims: Any = None, batch: str | None = None, call: tuple[Any, Any] = ((), {})
) -> Exportable:
    """The model as the `Exportable` that `lumora.export` writes, with the same `dims` and `batch`.

    `call` may be an example `(args, kwargs)`. It fixes the sizes that have no bound.
    """
    graph = model._graph
    example = bind_arguments(graph.inputs, *call) if any(call) else {}
    inputs = {name: x for name, x in graph.inputs.items() if x.is_required or name in example}
    shapes = {name: _axis_labels(x, example.get(name)) for name, x in inputs.items()}
    # A `Dim` with the default buckets counts as a plain bound.
    known = {name: x.max if x == lm.Dim(name, x.max) else x for name, x in graph.dims.items()}

    def probe(given: dict[str, Any]) -> None:
        with suppress(SpecialisationError):
            graph.trace(given, TraceState(may_specialise=False))

    equal = equal_sizes(probe, shapes, {name: x.dtype for name, x in inputs.items()})
    sizes = NamedSizes(shapes, known, dims, batch, equal)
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
            state = TraceState(given.pop(graph.seed_name or "", None), may_specialise=False)
            results = dict(zip(graph.output_names, graph.trace(given, state, on_node), strict=True))
        except SpecialisationError as need:
            names = ", ".join(sorted(need.names))
            problem = f"an operator's parameter or a loop depends on the values in {names}"
            raise ShapeError(f"{problem}: make those constants of the model") from None
        for name, result in results.items():
            if isinstance(result, dict):  # Its key is a narrow type.
                raise UnsupportedError(
                    f"cannot export the output {name!r} of type {next(iter(result))}"
                )
        return results

    if graph.seed_name:
        placeholders[graph.seed_name] = np.zeros((), np.int64)
    compiled = lm.compile(function, dynamic={"given": dynamic}, **model._options)
    return Exportable(
        compiled, (), sizes.batch, kwargs=placeholders, is_imported=True, seed=graph.seed_name
    )


def _axis_labels(declared: ModelInput, example: Any) -> list[Hashable]:
    """Each axis's size or name. A dynamic axis with no name is labelled `(input, axis)`."""
    if declared.is_sequence or declared.dtype in NARROW_DTYPES:
        raise UnsupportedError(f"cannot export the input {declared.name!r}, which is {declared}")
    if declared.shape is None and example is None:
        raise LumoraError(f"the input {declared.name!r} has no shape: give lm.export an example")
    shape = [None] * example.ndim if declared.shape is None else declared.shape
    return [(declared.name, axis) if n is None else n for axis, n in enumerate(shape)]
