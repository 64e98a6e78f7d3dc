"""Parses the guards that an exported program puts on its sizes, and turns them into Lumora's.

Guards are stored as text, which PyTorch would pass to `exec` or `sympify`. A model is data, so here
the text is matched against a small grammar.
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
from lumora.torch.symbols import as_size, sympy_expr

# A hostile file could otherwise make SymPy expand an expression for hours.
_MAX_CHARACTERS, _MAX_POWER = 10_000, 8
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


def parse_guards(guards: Sequence[str], inputs: Any, examples: Sequence[Any]) -> list[Any]:
    """Parses guards such as `L['x'].size()[0] % 3 == 0` into SymPy conditions.

    `inputs` is a tree of positions among `examples`, whose shapes have the symbols.
    """

    def look_up(path: list[Any]) -> Any:
        *keys, attribute, axis = path
        if keys[0] not in inputs:  # `args[0]` is named `args_0`, and `kwargs["y"]` is named `y`.
            keys[:2] = [keys[1] if isinstance(keys[1], str) else "{}_{}".format(*keys)]
        child = inputs
        for key in keys:
            children = trees.children(child) or {}
            # A named tuple has become a dictionary, but a guard may index it by position.
            child = children[key] if key in children else [*children.values()][key]
        return sympy_expr(examples[child].shape[axis]) if attribute == "size" else None

    return [parse(str(text), look_up) for text in guards]


def parse(text: str, look_up: Callable[[list[Any]], Any] = lambda path: None) -> Any:
    """Parses a size or a condition. `look_up` gets `["x", "size", 1]` for `L["x"].size()[1]`."""

    def read(node: ast.AST) -> Any:
        match node:
            case ast.Constant(bool(value)):
                return sympy.true if value else sympy.false
            case ast.Constant(int(value)):
                return sympy.Integer(value)
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                if power <= _MAX_POWER and "**" not in ast.unparse(base):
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
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(text)
        return read(ast.parse(text, mode="eval").body)
    except (ArithmeticError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        problem = f"the program's {text[:200]!r} is not integer arithmetic on its inputs' sizes"
        raise LumoraError(f"{problem}: export it with those sizes fixed") from None


def _path(node: ast.AST) -> list[Any]:
    """The keys and attribute names in an expression that starts from `L`, a guard's arguments."""
    match node:
        case ast.Name("L"):
            return []
        case ast.Subscript(value, ast.Constant(key)) | ast.Attribute(value, key):
            return [*_path(value), key]
        case ast.Call(ast.Attribute(value, "size"), [], []):
            return [*_path(value), "size"]
    raise ValueError(node)


def slack(condition: Any, sizes: Mapping[Any, Any]) -> Any:
    """A Lumora size that is at least 0 exactly where the condition holds, as `require` takes it."""
    if condition in (sympy.true, sympy.false):
        return 0 if condition else -1
    if isinstance(condition, sympy.Not):
        return -1 - slack(condition.args[0], sizes)
    if isinstance(condition, sympy.And):  # The minimum over its parts.
        return reduce(least, [slack(part, sizes) for part in condition.args])
    if isinstance(condition, sympy.Or):  # The maximum over its parts.
        return -reduce(least, [-slack(part, sizes) for part in condition.args])
    excess = as_size(condition.lhs, sizes) - as_size(condition.rhs, sizes)
    if_equal = least(excess, -excess)
    by_operator = {">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}
    return (by_operator | {"==": if_equal, "!=": -1 - if_equal})[condition.rel_op]
