"""The JSON graph of a `.pt2` file, as a module that PyTorch can trace.

PyTorch's own reader resolves any function by name, and prints the file's names into Python code.
Here a name is only ever a key, and only the operations below and ATen's can be called.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._export.serde import serialize

from lumora.errors import LumoraError
from lumora.torch.symbols import as_size

DTYPES: Mapping[Any, torch.dtype] = serialize._SERIALIZE_TO_TORCH_DTYPE
_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_"
_ON_SIZES: dict[str, Any] = {"math.trunc": math.trunc}
_ON_SIZES |= {f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()}
_ON_SIZES |= {
    f"torch.sym_{name}": getattr(torch, f"sym_{name}")
    for name in ("not", "int", "float", "ite", "max", "min", "sqrt")
}
_ON_SIZES["torch._sym_sqrt"] = _ON_SIZES["torch.sym_sqrt"]
_WITH_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_WITH_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
# The parameters that may be text. Others, such as the `filename` of `from_file`, reach outside.
_TEXTS = """api_name approximate assert_msg equation indexing interpolation mode ord p padding
padding_side reduce rounding_mode side UPLO"""
_LITERALS: dict[str, Any] = {
    "as_int": int,
    "as_float": float,
    "as_bool": bool,
    "as_string": str,
    "as_none": lambda _: None,
    "as_device": lambda _: torch.device("cpu"),
    "as_scalar_type": DTYPES.__getitem__,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT.__getitem__,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT.__getitem__,
}
_WRAPPERS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")


def value_of(argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    ((kind, x),) = argument.items()
    if kind in _LITERALS:
        return _LITERALS[kind](x)
    if kind in ("as_tensor", "as_name"):
        return values[x["name"] if kind == "as_tensor" else x]
    if kind in _WRAPPERS:
        return value_of(x, values)
    if kind.endswith("s"):
        return [value_of({kind[:-1]: item}, values) for item in x]
    raise LumoraError(f"Lumora cannot export an argument of the kind {kind!r}")


def _define(result: Mapping[str, Any], value: Any, values: dict[str, Any]) -> None:
    ((kind, x),) = result.items()
    if kind in ("as_tensor", "as_name"):
        values[x["name"] if kind == "as_tensor" else x] = value
    elif kind in _WRAPPERS:
        _define(x, value, values)
    elif kind.endswith("s"):
        for item, part in zip(x, value, strict=True):
            _define({kind[:-1]: item}, part, values)


def _operation(target: str) -> Any:
    """None unless it is an operation of PyTorch's dispatcher, which leaves out TorchScript's."""
    match target.split("."):
        case ["torch", "ops", "aten" | "prims" as space, name, overload]:
            full = f"{space}::{name}" + ("" if overload == "default" else f".{overload}")
            if name == "sym_size" or (full.isprintable() and torch._C._dispatch_has_kernel(full)):
                found = getattr(getattr(getattr(torch.ops, space), name), overload)
                return found if isinstance(found, torch._ops.OpOverload) else None
    return None


def unknown_operations(graph: Mapping[str, Any]) -> set[str]:
    found = set()
    for node in graph["nodes"]:
        target = node["target"]
        if target not in (*_ON_SIZES, _WITH_GRAD, _WITH_AUTOCAST) and not _operation(target):
            found.add(target.removeprefix("torch.ops."))
        for x in node["inputs"]:
            if "as_graph" in x["arg"]:
                found |= unknown_operations(x["arg"]["as_graph"]["graph"])
    return found


def _call(node: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    target, given = node["target"], node["inputs"]
    if target in (_WITH_GRAD, _WITH_AUTOCAST):
        at = next(i for i, x in enumerate(given) if "as_graph" in x["arg"])
        settings = [value_of(x["arg"], values) for x in given[:at]]
        operands = [value_of(x["arg"], values) for x in given[at + 1 :]]
        is_cast = target == _WITH_AUTOCAST and settings[2]
        if is_cast and settings[0] != "cpu":
            raise LumoraError("Lumora cannot export a GPU's autocast: cast the model instead")
        with torch.autocast("cpu", settings[1] if is_cast else None, enabled=bool(is_cast)):
            results = _run(given[at]["arg"]["as_graph"]["graph"], operands)
        return results[0] if len(node["outputs"]) == 1 else results
    if target in _ON_SIZES:
        operands = [value_of(x["arg"], values) for x in given]
        if any(isinstance(x, str | list) for x in operands):
            raise LumoraError(f"{target} needs numbers")
        if any(isinstance(x, int) and abs(x) > 1 << 63 for x in operands) or (
            target == "_operator.pow" and isinstance(operands[1], int) and operands[1] > 64
        ):
            raise LumoraError(f"{target} is given a number that is too large for a size")
        return _ON_SIZES[target](*operands)
    operation, named = _operation(target), {x["name"]: value_of(x["arg"], values) for x in given}
    for name, x in named.items():
        texts = [item for item in (x if isinstance(x, list) else [x]) if isinstance(item, str)]
        if texts and name not in _TEXTS.split():
            raise LumoraError(f"Lumora cannot export {operation}, whose {name!r} is text")
    schema = operation._schema.arguments
    positional = [x for x in schema if not x.kwarg_only]
    while positional and positional[-1].name not in named:
        positional.pop()
    keywords = {x.name: named[x.name] for x in schema if x.kwarg_only and x.name in named}
    return operation(*[named.get(x.name, x.default_value) for x in positional], **keywords)


def _run(graph: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
    values: dict[str, Any] = {}
    for argument, x in zip(graph["inputs"], inputs, strict=True):
        _define(argument, x, values)
    for node in graph["nodes"]:
        found, results = _call(node, values), node["outputs"]
        for result, x in zip(results, found if len(results) > 1 else [found], strict=False):
            _define(result, x, values)
    return [value_of(x, values) for x in graph["outputs"]]


class Replay(torch.nn.Module):
    """Takes the user's tensors, and gives the user's results, both flat.

    `held` has the graph's other inputs by position, and `written` the input that a result replaces.
    """

    def __init__(
        self,
        graph: Mapping[str, Any],
        held: Mapping[int, Any],
        written: Mapping[int, int],
        shapes: Sequence[Sequence[Any]],
        ranges: Mapping[Any, tuple[int | None, int | None]],
    ) -> None:
        super().__init__()
        # In a closure, since PyTorch copies and compares a module's attributes as it traces.
        self._facts: Any = lambda: (graph, held, written, shapes, ranges)
        for position, x in held.items():
            if isinstance(x, torch.Tensor):
                self.register_buffer(f"held_{position}", x)

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        graph, held, written, shapes, ranges = self._facts()
        _relate(tensors, shapes, ranges)
        given = iter(tensors)
        inputs = [
            getattr(self, f"held_{i}", held[i]) if i in held else next(given)
            for i in range(len(graph["inputs"]))
        ]
        results = _run(graph, inputs)
        for result, position in written.items():
            inputs[position].copy_(results[result])
        return tuple(x for i, x in enumerate(results) if i not in written)


def _relate(tensors: Sequence[torch.Tensor], shapes: Any, ranges: Mapping[Any, Any]) -> None:
    """Tell the tracer what the file says of the sizes: their ranges, and which are equal."""
    declarations = zip(shapes, tensors, strict=True)
    pairs = [pair for shape, x in declarations for pair in zip(shape, x.shape, strict=True)]
    sizes: dict[Any, Any] = {}
    for declared, size in sorted(pairs, key=lambda pair: not pair[0].is_Symbol):
        if declared.is_Symbol and declared not in sizes:
            sizes[declared] = size
        elif declared.free_symbols and declared.free_symbols <= sizes.keys():
            torch._check(size == as_size(declared, sizes))
        elif declared.free_symbols:  # As in `2 * n + 1`, where no axis is `n` itself.
            (symbol,) = declared.free_symbols
            scale, offset = map(int, sympy.Poly(declared, symbol).all_coeffs())
            torch._check((size - offset) % scale == 0)
            sizes[symbol] = (size - offset) // scale
    for symbol, size in sizes.items():
        low, high = ranges.get(symbol, (None, None))
        if low is not None:
            torch._check(size >= low)
        if high is not None:
            torch._check(size <= high)
