"""What a NumPy ufunc does with a tensor: an operator runs in Lumora, and all else is an error.

NumPy turns `array + tensor` into `np.add(array, tensor)`, so the two cannot be told apart.
"""

from typing import Any

import numpy as np

from lumora.errors import DTypeError
from lumora.graph.node import user_line
from lumora.graph.tensor import METHODS, Tensor

# For the ufunc behind each operator, the method that Python calls on a right operand.
_REFLECTED_ARITHMETIC = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "floor_divide": "__rfloordiv__",
    "remainder": "__rmod__",
    "power": "__rpow__",
    "matmul": "__rmatmul__",
    "bitwise_and": "__rand__",
    "bitwise_or": "__ror__",
    "bitwise_xor": "__rxor__",
    "left_shift": "__rlshift__",
    "right_shift": "__rrshift__",
}
_REFLECTED_COMPARISONS = {
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
    "equal": "__eq__",
    "not_equal": "__ne__",
}
_REFLECTED = _REFLECTED_ARITHMETIC | _REFLECTED_COMPARISONS
# The array API's names, where they differ from NumPy's.
_ARRAY_API_NAMES = {
    "absolute": "abs",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "conjugate": "conj",
    "fabs": "abs",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
}


def array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Tensor:
    """`Tensor.__array_ufunc__`."""
    name, left = ufunc.__name__, inputs[0]
    is_operator = method == "__call__" and name in _REFLECTED and not options
    if not (is_operator and isinstance(left, np.ndarray | np.generic)):
        raise DTypeError(f"{_explanation(name, method, options)} ({user_line()})")
    if name in _REFLECTED_COMPARISONS and type(left) is np.ndarray and left.ndim == 0:
        # NumPy wraps a scalar in an array to compare it, which would make a constant a weight.
        left = left[()]
    result: Tensor = getattr(x, _REFLECTED[name])(left)
    return result


def _explanation(name: str, method: str, options: dict[str, Any]) -> str:
    called = f"np.{name}" if method == "__call__" else f"np.{name}.{method}"
    own_name = _ARRAY_API_NAMES.get(name, name)
    if method != "__call__" or own_name not in METHODS:
        remedy = "use Lumora's functions"
    elif "out" in options:
        remedy = f"use y = lm.{own_name}(...), which does not write to an array in place"
    else:
        remedy = f"use lm.{own_name}"
    conversion = "outside a compiled function convert the tensor with np.asarray"
    return f"{called} cannot take a Lumora tensor: {remedy}, or {conversion}"
