"""PyTorch's symbolic sizes, which are SymPy expressions, as values and as Lumora's sizes."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lumora.errors import ShapeError
from lumora.graph import least

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Bindings: TypeAlias = dict[sympy.Symbol, Any]

_OPERATIONS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": least,
    "Max": lambda a, b: a + b - least(a, b),
    "Identity": lambda a: a,
}


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def is_computable(node: Node) -> bool:
    """Whether a node is a number that follows from the sizes of a call."""
    example = node.meta.get("val")
    is_number = isinstance(example, (*SYMBOLIC, int, float))
    return is_number and not free_unbacked_symbols(example)


def bind(example: Any, actual: Any, sizes: Bindings) -> None:
    """Learn the values of the symbols that stand alone in `example`, or in its layout."""
    if isinstance(example, torch.Tensor):
        example, actual = ((*x.shape, *x.stride(), x.storage_offset()) for x in (example, actual))
    if isinstance(example, tuple | list):
        for pair in zip(example, actual, strict=True):
            bind(*pair, sizes)
    elif isinstance(example, SYMBOLIC) and (symbol := example.node.expr).is_Symbol:
        sizes.setdefault(symbol, actual)


def value_of(example: Any, sizes: Bindings) -> Any:
    if not isinstance(example, SYMBOLIC):
        return example
    return example.node.pytype(example.node.expr.xreplace(sizes))


def as_size(x: Any, sizes: Mapping[sympy.Symbol, Any]) -> Any:
    """An integer expression, in terms of `sizes`. Some of those may be symbolic in Lumora."""
    if x.is_Symbol and x in sizes:
        return sizes[x]
    if not x.free_symbols <= sizes.keys():
        raise ShapeError(f"the size {x} depends on the values in a tensor")
    if all(isinstance(sizes[symbol], int) for symbol in x.free_symbols):
        return int(x.xreplace({symbol: sympy.Integer(sizes[symbol]) for symbol in x.free_symbols}))
    if x.is_Pow and x.exp.is_Integer and x.exp > 0:
        return reduce(operator.mul, [as_size(x.base, sizes)] * int(x.exp))
    if type(x).__name__ not in _OPERATIONS or not all(part.is_integer for part in x.args):
        raise ShapeError(f"the size {x} cannot stay symbolic")
    return reduce(_OPERATIONS[type(x).__name__], [as_size(part, sizes) for part in x.args])
