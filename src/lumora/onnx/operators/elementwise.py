"""Operators that work on each element alone."""

import functools
from collections.abc import Callable
from typing import Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import is_float
from lumora.onnx.table import operator

_UNARY = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseNot": "bitwise_invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "HardSwish": "hard_swish",
    "IsNaN": "isnan",
    "Log1p": "log1p",
    "Mish": "mish",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
# Between any number of inputs, from left to right. The schemas say how many each may have.
_JOINING = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Sum": "add",
    "Xor": "logical_xor",
}


def _unary(function: str) -> Callable[..., Tensor]:
    def translate(x: Tensor) -> Tensor:
        return getattr(lm, function)(x)

    return translate


def _joining(function: str) -> Callable[..., Tensor]:
    def translate(*operands: Tensor) -> Tensor:
        return functools.reduce(getattr(lm, function), operands)

    return translate


for _name, _function in _UNARY.items():
    operator(_name)(_unary(_function))
for _name, _function in _JOINING.items():
    operator(_name)(_joining(_function))


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(lm.add, operands) / len(operands)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers are rounded toward zero."""
    if is_float(a.dtype):
        return a / b
    return a // b + (((a < 0) != (b < 0)) & (a % b != 0)).astype(a.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    return lm.fmod(a, b) if fmod else a % b


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if is_float(x.dtype):
        return x ** _retyped(exponent, x)
    if is_float(exponent.dtype):
        # A whole result that came out a little low must not be cut to the integer below.
        result = x.astype(lm.float64) ** exponent.astype(lm.float64)
        whole = lm.round(result)
        return lm.where(lm.abs(result - whole) <= 1e-14 * lm.abs(whole), whole, result)
    # The reciprocal of an integer is rounded toward zero, which leaves only those of 1 and -1.
    whole = x ** lm.abs(exponent).astype(x.dtype)
    return lm.where((exponent < 0) & (lm.abs(x) != 1), 0, whole)


def _retyped(exponent: Tensor, x: Tensor) -> Tensor:
    """A constant stays one, so that `pow` can turn a square into a product."""
    source = exponent.node.inputs[0] if exponent.node.op == "cast" else exponent.node
    source = source.inputs[0] if source.op == "broadcast" else source
    if source.op != "const" or exponent.ndim > x.ndim or exponent.size != 1:
        return exponent.astype(x.dtype)
    return lm.asarray(Tensor(source).item(), dtype=x.dtype)


@operator("BitShift")
def shift(x: Tensor, places: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    # A negative count shifts everything out, as does one that is too large.
    places = lm.where(places < 0, 8 * x.dtype.itemsize, places)
    return x << places if direction == "LEFT" else x >> places


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return lm.where(condition, x, y)


@operator("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else lm.maximum(x, low.reshape(()))
    return x if high is None else lm.minimum(x, high.reshape(()))


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return lm.isinf(x) & lm.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return lm.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * lm.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return lm.where(x > 0, x, alpha * lm.expm1(x / alpha))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return lm.gelu(x, approximate=approximate == "tanh")


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return lm.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return lm.where(x < 0, x * slope, x)
