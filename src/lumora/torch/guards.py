"""What an exported program assumes of its sizes: parsed from text, and demanded of each call.

PyTorch would hand this text to `exec` or `sympify`. Here it is read against a small grammar.
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from lumora.errors import LumoraError
from lumora.graph import least, trees
from lumora.torch.symbols import as_size, expression

_MOST_CHARACTERS, _HIGHEST_POWER = 10_000, 8
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: FloorDiv,
    ast.Mod: PythonMod,
    ast.USub: operator.neg,
    ast.Not: sympy.Not,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
}
_FUNCTIONS: dict[str, Any] = {"Integer": lambda x: x, "Add": sympy.Add, "Mul": sympy.Mul}
_FUNCTIONS |= {"min": Min, "max": Max, "torch.sym_min": Min, "torch.sym_max": Max}


def conditions(guards: Sequence[str], inputs: Any, examples: Sequence[Any]) -> list[Any]:
    """PyTorch's guards. `inputs` is a nest of positions among `examples`."""

    def look_up(path: list[Any]) -> Any:
        *keys, attribute, axis = path
        if keys[0] not in inputs:  # One of `*args` or of `**kwargs`.
            keys[:2] = [keys[1] if isinstance(keys[1], str) else "{}_{}".format(*keys)]
        part = inputs
        for key in keys:
            parts = trees.children(part) or {}
            part = parts[key] if key in parts else [*parts.values()][key]  # A named tuple's.
        return expression(examples[part].shape[axis]) if attribute == "size" else None

    return [parse(str(text), look_up) for text in guards]


def parse(text: str, look_up: Callable[[list[Any]], Any] = lambda path: None) -> Any:
    """A size, or a condition on sizes. `look_up` gets `["x", "size", 1]` for `x.size()[1]`."""

    def read(node: ast.AST) -> Any:
        match node:
            case ast.Constant(bool(value)):
                return sympy.true if value else sympy.false
            case ast.Constant(int(value)):
                return sympy.Integer(value)
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                if power <= _HIGHEST_POWER and "**" not in ast.unparse(base):
                    return read(base) ** power
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](read(operand))
            case ast.BoolOp(op, operands):
                return _OPERATORS[type(op)](*map(read, operands))
            case ast.Compare(left, ops, others):
                pairs = zip(ops, pairwise(map(read, [left, *others])), strict=True)
                return sympy.And(*[_OPERATORS[type(op)](*pair) for op, pair in pairs])
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return sympy.Symbol(name, positive=True, integer=True)
            case ast.Call(function, args, []) if ast.unparse(function) in _FUNCTIONS:
                return _FUNCTIONS[ast.unparse(function)](*map(read, args))
            case _ if (found := look_up(_path(node))) is not None:
                return found
        raise ValueError(node)

    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(text)
        return read(ast.parse(text, mode="eval").body)
    except (ArithmeticError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        problem = f"the program's {text[:200]!r} is not integer arithmetic on its inputs' sizes"
        raise LumoraError(f"{problem}: export it with those sizes fixed") from None


def _path(node: ast.AST) -> list[Any]:
    match node:
        case ast.Name("L"):
            return []
        case ast.Subscript(value, ast.Constant(key)) | ast.Attribute(value, key):
            return [*_path(value), key]
        case ast.Call(ast.Attribute(value, "size"), [], []):
            return [*_path(value), "size"]
    raise ValueError(node)


def margin(condition: Any, sizes: Mapping[Any, Any]) -> Any:
    """A size of Lumora's that is negative just where the condition fails."""
    if condition in (sympy.true, sympy.false):
        return 0 if condition else -1
    if isinstance(condition, sympy.Not):
        return -1 - margin(condition.args[0], sizes)
    if isinstance(condition, sympy.And | sympy.Or):
        sign = 1 if isinstance(condition, sympy.And) else -1
        return sign * reduce(least, [sign * margin(part, sizes) for part in condition.args])
    excess = as_size(condition.lhs, sizes) - as_size(condition.rhs, sizes)
    nearness = least(excess, -excess)
    by_operator = {">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}
    return (by_operator | {"==": nearness, "!=": -1 - nearness})[condition.rel_op]
