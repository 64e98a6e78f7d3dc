"""An ONNX model as a function for a `.lumora` file, with its inputs' and outputs' names."""

from collections.abc import Hashable, Mapping
from copy import copy
from typing import Any

import numpy as np

import lumora as lm
from lumora.errors import LumoraError, ShapeError
from lumora.formats import Exportable, NamedSizes, SourceLines
from lumora.onnx.blocks import Step
from lumora.onnx.dtypes import NARROW, UnsupportedError
from lumora.onnx.inputs import Input
from lumora.onnx.model import Model, _Specialise
from lumora.onnx.tracing import Closure
from lumora.onnx.values import Value


def onnx_program(
    model: Model, dims: Any, batch: str | None, call: tuple[Any, Any] = ((), {})
) -> Exportable:
    """`call` may be an example `(args, kwargs)`. It fixes the sizes that have no bound."""
    example = model._bind(*call) if any(call) else {}
    inputs = {name: x for name, x in model.inputs.items() if x.is_required or name in example}
    shapes = {name: _labels(x, example.get(name)) for name, x in inputs.items()}
    known = {name: x.max if x == lm.Dim(name, x.max) else x for name, x in model._dims.items()}
    sizes = NamedSizes(shapes, known, dims, batch)
    if not example:
        sizes.refuse_unbounded()
    blanks, marks = {}, {}
    for name, labels in shapes.items():
        marks[name] = {axis: sizes.dims[n] for axis, n in enumerate(labels) if n in sizes.dims}
        largest: Any = [sizes.dims[n].max if n in sizes.dims else n for n in labels]
        shape = example[name].shape if example else largest
        blanks[name] = np.broadcast_to(np.zeros((), inputs[name].dtype), shape)

    def function(**given: Any) -> dict[str, Any]:
        traced = _with_named_nodes(model) if sizes.batch else model
        try:
            results = dict(zip(model.output_names, traced._trace(False, given), strict=True))
        except _Specialise as need:
            problem = f"a shape or a loop depends on the values in {', '.join(sorted(need.names))}"
            raise ShapeError(f"{problem}: make those constants of the model") from None
        for name, result in results.items():
            if isinstance(result, dict):
                raise UnsupportedError(f"a file cannot give {name!r} as {next(iter(result))}")
        return results

    compiled = lm.compile(function, dynamic={"given": marks}, **model._options)
    return Exportable(compiled, (), sizes.batch, kwargs=blanks, is_imported=True)


def _with_named_nodes(model: Model) -> Model:
    """The model for one trace, whose nodes name its operators. A refusal shows that name."""
    lines = SourceLines()

    class Naming(Closure):
        def _named(
            self, step: Step, inputs: list[Value], scope: Mapping[str, Value]
        ) -> list[Value]:
            results = super()._named(step, inputs, scope)
            lines.attribute(results, step.label)
            return results

    named = copy(model)
    named._main = Naming(**vars(model._main))
    return named


def _labels(declared: Input, example: Any) -> list[Hashable]:
    """An open size that has no name is known by its place."""
    if declared.is_sequence or declared.dtype in NARROW:
        raise UnsupportedError(f"a file cannot take {declared.name!r}, which is {declared}")
    if declared.shape is None and example is None:
        raise LumoraError(f"the input {declared.name!r} has no shape: give lm.export an example")
    shape = [None] * example.ndim if declared.shape is None else declared.shape
    return [(declared.name, axis) if n is None else n for axis, n in enumerate(shape)]
