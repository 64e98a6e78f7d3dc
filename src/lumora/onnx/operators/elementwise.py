"""Elementwise operators: arithmetic, logic, comparisons and activations."""

import functools
from collections.abc import Callable
from typing import Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import is_float
from lumora.onnx.table import operator

# Lumora has these under the same name, in lower case.
_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor
Greater IsNaN Less Log1p Mish Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh
Where"""
_DIRECT = {name: getattr(lm, name.lower()) for name in _SAME_NAME.split()}
_DIRECT |= {
    "And": lm.logical_and,
    "BitwiseAnd": lm.bitwise_and,
    "BitwiseNot": lm.bitwise_invert,
    "BitwiseOr": lm.bitwise_or,
    "BitwiseXor": lm.bitwise_xor,
    "GreaterOrEqual": lm.greater_equal,
    "HardSwish": lm.hard_swish,
    "LessOrEqual": lm.less_equal,
    "Mul": lm.multiply,
    "Neg": lm.negative,
    "Not": lm.logical_not,
    "Or": lm.logical_or,
    "Sub": lm.subtract,
    "Xor": lm.logical_xor,
}
# These fold any number of inputs from left to right.
_VARIADIC = {"Max": lm.maximum, "Min": lm.minimum, "Sum": lm.add}
_POW_TOLERANCE = 1e-14  # Above the relative error of `pow` in float64.


def _fold_left(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return functools.reduce(function, operands)


def _apply(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*operands)


for _name, _function in _DIRECT.items():
    operator(_name)(functools.partial(_apply, _function))
for _name, _function in _VARIADIC.items():
    operator(_name)(functools.partial(_fold_left, _function))


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(lm.add, operands) / len(operands)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integer division truncates toward zero, whereas Lumora's `//` floors."""
    if is_float(a.dtype):
        return a / b
    was_rounded_down = ((a < 0) != (b < 0)) & (a % b != 0)
    return a // b + was_rounded_down.astype(a.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    return lm.fmod(a, b) if fmod else a % b


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if is_float(x.dtype):
        return x ** _cast_exponent(exponent, x)
    if is_float(exponent.dtype):
        # The result will be truncated, so 7.999... must first become the 8 that it stands for.
        result = x.astype(lm.float64) ** exponent.astype(lm.float64)
        whole = lm.round(result)
        return lm.where(lm.abs(result - whole) <= _POW_TOLERANCE * lm.abs(whole), whole, result)
    # A negative power truncates to zero, unless the base is 1 or -1.
    whole = x ** lm.abs(exponent).astype(x.dtype)
    return lm.where((exponent < 0) & (lm.abs(x) != 1), 0, whole)


def _cast_exponent(exponent: Tensor, x: Tensor) -> Tensor:
    """Casts to the type of `x`. A constant stays a constant, so that `x ** 2` becomes `x * x`."""
    source = exponent.node.inputs[0] if exponent.node.op == "cast" else exponent.node
    source = source.inputs[0] if source.op == "broadcast" else source
    if source.op != "const" or exponent.ndim > x.ndim or exponent.size != 1:
        return exponent.astype(x.dtype)
    return lm.asarray(Tensor(source).item(), dtype=x.dtype)


@operator("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    # A negative count shifts everything out, as does one that is too large.
    count = lm.where(count < 0, 8 * x.dtype.itemsize, count)
    return x << count if direction == "LEFT" else x >> count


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
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return lm.where(x < 0, x * slope, x)
