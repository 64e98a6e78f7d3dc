"""Evaluates PyTorch's symbolic sizes, which are SymPy expressions, as numbers or Lumora's sizes."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from lumora.errors import ShapeError
from lumora.graph import greatest, least

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
SymbolValues: TypeAlias = dict[sympy.Symbol, Any]


def _floor_divide(a: Any, b: Any) -> Any:
    """Lumora's sizes take only positive divisors."""
    return -a // -b if isinstance(b, int) and b < 0 else a // b


_OPERATIONS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": _floor_divide,
    "CleanDiv": _floor_divide,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": least,
    "Max": greatest,
    "Identity": lambda a: a,
}


def sympy_expr(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC_TYPES) else sympy.sympify(size)


def is_size_expr(node: Node) -> bool:
    """Whether a node is a number that follows from the call's sizes, and not from tensor data."""
    example = node.meta.get("val")
    is_number = isinstance(example, (*SYMBOLIC_TYPES, int, float))
    return is_number and not free_unbacked_symbols(example)


def is_int_expr(node: Node) -> bool:
    """Lumora computes these from its symbolic sizes. The host computes floats, and passes them."""
    return is_size_expr(node) and not isinstance(node.meta["val"], torch.SymFloat)


def tensor_operations(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that need translating: every call, except arithmetic on sizes."""
    return [x for x in nodes if x.op == "call_function" and not is_size_expr(x)]


def symbols_in(examples: Any) -> Any:
    """The symbols in a tree of fake tensors and symbolic numbers. Other leaves are ignored."""
    kinds = (torch.Tensor, torch.Size, *SYMBOLIC_TYPES)
    return free_symbols([x for x in tree_leaves(examples) if isinstance(x, kinds)])


def bind_symbols(example: Any, actual: Any, sizes: SymbolValues) -> None:
    """Adds to `sizes` each bare symbol of `example`, with the value that it has in `actual`."""
    if isinstance(example, torch.Tensor):
        example, actual = ((*x.shape, *x.stride(), x.storage_offset()) for x in (example, actual))
    if isinstance(example, tuple | list):
        for pair in zip(example, actual, strict=True):
            bind_symbols(*pair, sizes)
    elif isinstance(example, SYMBOLIC_TYPES) and (symbol := example.node.expr).is_Symbol:
        sizes.setdefault(symbol, actual)


def symbol_readers(examples: Sequence[Any]) -> list[tuple[sympy.Symbol, int, Callable[[Any], Any]]]:
    """What `bind_symbols` would do for these examples, worked out once.

    Each symbol comes with the position of an example, and a function that reads it from the value.
    """
    found: dict[sympy.Symbol, tuple[int, Callable[[Any], Any]]] = {}
    for position, example in enumerate(examples):
        parts: list[tuple[Any, Callable[[Any], Any]]] = [(example, lambda x: x)]
        if isinstance(example, torch.Tensor) and symbols_in(example):
            parts = []
            for method in ("size", "stride"):
                sizes = enumerate(getattr(example, method)())
                parts += [(size, operator.methodcaller(method, axis)) for axis, size in sizes]
            parts.append((example.storage_offset(), operator.methodcaller("storage_offset")))
        for size, read in parts:
            if isinstance(size, SYMBOLIC_TYPES) and size.node.expr.is_Symbol:
                found.setdefault(size.node.expr, (position, read))
    return [(symbol, position, read) for symbol, (position, read) in found.items()]


def evaluate(example: Any, sizes: SymbolValues) -> Any:
    """The Python number that a symbolic one is, at these concrete sizes."""
    if not isinstance(example, SYMBOLIC_TYPES):
        return example
    return example.node.pytype(example.node.expr.xreplace(sizes))


def as_size(x: Any, sizes: Mapping[sympy.Symbol, Any]) -> Any:
    """Evaluates a SymPy integer expression at `sizes`, which may be Lumora's symbolic sizes."""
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
