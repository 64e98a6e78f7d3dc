"""Checks that what a trace assumed about its dynamic sizes holds for all of their values."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lumora.errors import LumoraError

_MAX_POINTS = 1 << 20  # For each guard. That is every length of a million-token context.
# By their class names in SymPy and PyTorch. All but the unary ones take two or more operands.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
}
_UNARY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Not": np.logical_not,
    "ToFloat": operator.pos,
    "TruncToInt": np.trunc,
    "FloorToInt": np.floor,
    "CeilToInt": np.ceil,
}


def check_guards(environment: ShapeEnv, bounds: Mapping[Any, int]) -> None:
    """Tries the smallest sizes up to a limit, the bounds, and those near a guard's constants."""
    conditions = [guard.expr for guard in environment.guards]
    conditions += [sympy.Eq(x, environment.replace(x)) for x in bounds]
    for condition in set(conditions) - {sympy.true}:
        symbols = [x for x in bounds if x in condition.free_symbols]
        named = [abs(int(x)) + step for x in condition.atoms(sympy.Integer) for step in (-1, 0, 1)]
        count = round(_MAX_POINTS ** (1 / max(len(symbols), 1)))
        # PyTorch traces as if every size were 2 or more, and then accepts 1.
        tried = [np.r_[2 : min(count, bounds[x]), named, bounds[x]] for x in symbols]
        grid = np.ix_(*(n.clip(2, bounds[x]) for n, x in zip(tried, symbols, strict=True)))
        try:
            holds = bool(np.all(_evaluate(condition, dict(zip(symbols, grid, strict=True)))))
        except KeyError:  # It has an operation or a symbol that cannot be checked.
            holds = False
        if not holds:
            raise LumoraError(f"its Python code branches on a size, and assumes {condition}")


def _evaluate(x: Any, sizes: Mapping[Any, Any]) -> Any:
    """In float64, which holds sizes exactly, and in which their products cannot wrap round."""
    if x.is_Number:
        return float(x)
    if not x.args:
        return sizes[x].astype(np.float64)
    name, operands = type(x).__name__, [_evaluate(part, sizes) for part in x.args]
    if name in _UNARY_OPERATIONS:
        return _UNARY_OPERATIONS[name](*operands)
    return reduce(_OPERATIONS[name], operands)
