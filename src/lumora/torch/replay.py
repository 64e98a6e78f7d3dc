"""Interprets the JSON graph of a `.pt2` file, as a module that PyTorch can trace.

PyTorch's own reader resolves any function by name, and prints the file's names into Python code.
Here a name is only ever a key, and only ATen's operations and those listed below can be called.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._export.serde import serialize
from torch.utils._pytree import tree_leaves

from lumora.errors import LumoraError
from lumora.torch.guards import parse
from lumora.torch.symbols import as_size

DTYPES_BY_CODE: Mapping[Any, torch.dtype] = serialize._SERIALIZE_TO_TORCH_DTYPE
_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_"
_SIZE_FUNCTIONS: dict[str, Any] = {"math.trunc": math.trunc}
_SIZE_FUNCTIONS |= {f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()}
_SIZE_FUNCTIONS |= {
    f"torch.sym_{name}": getattr(torch, f"sym_{name}")
    for name in ("not", "int", "float", "ite", "max", "min", "sqrt")
}
_SIZE_FUNCTIONS["torch._sym_sqrt"] = _SIZE_FUNCTIONS["torch.sym_sqrt"]
_WITH_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
_BLOCKS = (_WITH_AUTOCAST, "torch.ops.higher_order.wrap_with_set_grad_enabled")
# The parameters that may be text. Others, such as the `filename` of `from_file`, are unsafe.
_TEXT_PARAMETERS = """api_name approximate assert_msg equation indexing interpolation mode ord p
padding padding_side reduce rounding_mode side UPLO"""
_LITERALS: dict[str, Any] = {
    "as_int": int,
    "as_float": float,
    "as_bool": bool,
    "as_string": str,
    "as_none": lambda _: None,
    "as_device": lambda _: torch.device("cpu"),
    "as_scalar_type": DTYPES_BY_CODE.__getitem__,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT.__getitem__,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT.__getitem__,
}
_WRAPPERS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")


def decode_argument(argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    """An argument's value, from JSON such as `{"as_int": 3}`. `values` has those with names."""
    ((kind, x),) = argument.items()
    if kind in _LITERALS:
        return _LITERALS[kind](x)
    if kind in ("as_tensor", "as_name"):
        return values[x["name"] if kind == "as_tensor" else x]
    if kind in _WRAPPERS:
        return decode_argument(x, values)
    if kind.endswith("s"):  # A list, as in `as_ints`.
        return [decode_argument({kind[:-1]: item}, values) for item in x]
    raise LumoraError(f"Lumora cannot export an argument of the kind {kind!r}")


def _define_result(result: Mapping[str, Any], value: Any, values: dict[str, Any]) -> None:
    """Stores a node's result in `values`, under the names that its JSON gives."""
    ((kind, x),) = result.items()
    if kind in ("as_tensor", "as_name"):
        values[x["name"] if kind == "as_tensor" else x] = value
    elif kind in _WRAPPERS:
        _define_result(x, value, values)
    elif kind.endswith("s"):
        for item, part in zip(x, value, strict=True):
            _define_result({kind[:-1]: item}, part, values)


def _find_operation(target: str) -> Any:
    """The operation of this name in PyTorch's dispatcher, if any. TorchScript's are not there."""
    match target.split("."):
        case ["torch", "ops", "aten" | "prims" as space, name, overload]:
            full = f"{space}::{name}" + ("" if overload == "default" else f".{overload}")
            if name == "sym_size" or (full.isprintable() and torch._C._dispatch_has_kernel(full)):
                found = getattr(getattr(getattr(torch.ops, space), name), overload)
                return found if isinstance(found, torch._ops.OpOverload) else None
    return None


def unknown_operations(graph: Mapping[str, Any]) -> set[str]:
    """The operations in a graph and its subgraphs that may not be called."""
    found = set()
    for node in graph["nodes"]:
        target = node["target"]
        if not (target in (*_SIZE_FUNCTIONS, *_BLOCKS) or _find_operation(target)):
            found.add(target.removeprefix("torch.ops."))
        for x in node["inputs"]:
            if "as_graph" in x["arg"]:
                found |= unknown_operations(x["arg"]["as_graph"]["graph"])
    return found


def _run_node(node: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    if node["target"] in _BLOCKS:
        return _run_block(node, values)
    given = [(x["name"], decode_argument(x["arg"], values)) for x in node["inputs"]]
    if node["target"] in _SIZE_FUNCTIONS:
        return _call_size_function(node["target"], [value for _, value in given])
    return _call_operation(_find_operation(node["target"]), dict(given))


def _run_block(node: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    """Runs a `no_grad` or `autocast` block. Its inputs are settings, a subgraph and operands."""
    given = [x["arg"] for x in node["inputs"]]
    at = next(i for i, x in enumerate(given) if "as_graph" in x)
    device, dtype, is_enabled = "cpu", None, False
    if node["target"] == _WITH_AUTOCAST:
        device, dtype, is_enabled = (decode_argument(x, values) for x in given[:3])
    if is_enabled and device != "cpu":
        raise LumoraError("Lumora cannot export a GPU's autocast: cast the model instead")
    operands = [decode_argument(x, values) for x in given[at + 1 :]]
    with torch.autocast("cpu", dtype if is_enabled else None, enabled=bool(is_enabled)):
        results = _run_graph(given[at]["as_graph"]["graph"], operands)
    return results[0] if len(node["outputs"]) == 1 else results


def _call_size_function(name: str, operands: list[Any]) -> Any:
    """Python's arithmetic would use any amount of memory on strings, lists or huge integers."""
    if any(isinstance(x, str | list) for x in operands):
        raise LumoraError(f"{name} needs numbers")
    is_huge_power = name == "_operator.pow" and isinstance(operands[1], int) and operands[1] > 64
    if is_huge_power or any(isinstance(x, int) and abs(x) > 1 << 63 for x in operands):
        raise LumoraError(f"{name} is given a number that is too large for a size")
    return _SIZE_FUNCTIONS[name](*operands)


def _call_operation(operation: Any, named: Mapping[str, Any]) -> Any:
    """Passes the arguments by position wherever the schema allows, as PyTorch's tracer expects."""
    for name, x in named.items():
        if name not in _TEXT_PARAMETERS.split() and any(isinstance(y, str) for y in tree_leaves(x)):
            raise LumoraError(f"Lumora cannot export {operation}, whose {name!r} is text")
    schema = operation._schema.arguments
    positional = [x for x in schema if not x.kwarg_only]
    while positional and positional[-1].name not in named:
        positional.pop()
    keywords = {x.name: named[x.name] for x in schema if x.kwarg_only and x.name in named}
    return operation(*[named.get(x.name, x.default_value) for x in positional], **keywords)


def _run_graph(graph: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
    values: dict[str, Any] = {}
    for argument, x in zip(graph["inputs"], inputs, strict=True):
        _define_result(argument, x, values)
    for node in graph["nodes"]:
        found, results = _run_node(node, values), node["outputs"]
        for result, x in zip(results, found if len(results) > 1 else [found], strict=False):
            _define_result(result, x, values)
    return [decode_argument(x, values) for x in graph["outputs"]]


@dataclass
class SerializedGraph:
    """A graph's `json`, the `ranges` of its symbols, and what its inputs and outputs are."""

    json: Mapping[str, Any]
    ranges: Mapping[str, Any]
    constants: dict[int, Any] = field(default_factory=dict)  # Inputs that the user does not give.
    user_tensors: list[Any] = field(default_factory=list)  # The metadata of the other inputs.
    mutations: dict[int, int] = field(default_factory=dict)  # The input that an output overwrites.


class ReplayModule(torch.nn.Module):
    """Takes the user's flat tensors, and returns the user's flat results."""

    def __init__(self, graph: SerializedGraph) -> None:
        super().__init__()
        # A closure hides it, since PyTorch copies and compares a module's attributes as it traces.
        self._get_graph: Any = lambda: graph
        for position, x in graph.constants.items():
            if isinstance(x, torch.Tensor):
                self.register_buffer(f"constant_{position}", x)

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        graph, given = self._get_graph(), iter(tensors)
        _constrain_sizes(graph, tensors)
        constants = {i: getattr(self, f"constant_{i}", x) for i, x in graph.constants.items()}
        positions = range(len(graph.json["inputs"]))
        inputs = [constants[i] if i in constants else next(given) for i in positions]
        results = _run_graph(graph.json, inputs)
        for output, position in graph.mutations.items():
            inputs[position].copy_(results[output])
        return tuple(x for i, x in enumerate(results) if i not in graph.mutations)


def _constrain_sizes(graph: SerializedGraph, tensors: Sequence[torch.Tensor]) -> None:
    """Tells the tracer what the file says of the dynamic sizes: their relations and ranges."""
    pairs = []
    for meta, x in zip(graph.user_tensors, tensors, strict=True):
        axes = zip(meta["sizes"], x.shape, strict=True)
        pairs += [(parse(n["as_expr"]["expr_str"]), size) for n, size in axes if "as_int" not in n]
    sizes: dict[Any, Any] = {}
    for declared, size in sorted(pairs, key=lambda pair: not pair[0].is_Symbol):
        if declared.is_Symbol and declared not in sizes:
            sizes[declared] = size
        elif declared.free_symbols <= sizes.keys():
            torch._check(size == as_size(declared, sizes))
        else:  # As in `2 * n + 1`, where no axis is `n` itself.
            (symbol,) = declared.free_symbols
            scale, offset = map(int, sympy.Poly(declared, symbol).all_coeffs())
            torch._check((size - offset) % scale == 0)
            sizes[symbol] = (size - offset) // scale
    for symbol, size in sizes.items():
        limits = graph.ranges.get(symbol.name, {})
        if limits.get("min_val") is not None:
            torch._check(size >= int(limits["min_val"]))
        if limits.get("max_val") is not None:
            torch._check(size <= int(limits["max_val"]))
