"""Elementwise operations. Operands are promoted by PyTorch's rules, which are not NumPy's."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates

_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh bitwise_and.Scalar bitwise_and.Tensor
bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_or.Scalar bitwise_or.Tensor
bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_xor.Scalar bitwise_xor.Tensor
ceil copysign.Scalar copysign.Tensor cos cosh digamma erf erfc erfinv exp exp2 expm1 floor hypot
lgamma log log10 log1p log2 logaddexp logical_not maximum minimum reciprocal relu round rsqrt
sigmoid silu sin sinh sqrt tan tanh trunc"""
# These convert their operands to the result's dtype first.
_IN_RESULT_TYPE = {name: getattr(lm, name.partition(".")[0]) for name in _SAME_NAME.split()}
_IN_RESULT_TYPE |= {
    "bitwise_not": lm.bitwise_invert,
    "__lshift__.Scalar __lshift__.Tensor prims.shift_left": lm.bitwise_left_shift,
    "__rshift__.Scalar __rshift__.Tensor prims.shift_right_arithmetic": lm.bitwise_right_shift,
    "fmax": lambda a, b: lm.where((a < b) | lm.isnan(a), b, a),
    "fmin": lambda a, b: lm.where((b < a) | lm.isnan(a), b, a),
    "angle": lambda x: lm.where(lm.isnan(x), x, lm.astype(x < 0, x.dtype) * lm.pi),
    "neg": lm.negative,
    "sign": lambda x: lm.astype(x > 0, lm.int8) - lm.astype(x < 0, lm.int8),  # Of NaN it is 0.
}
_ARITHMETIC = "add sub mul truediv floordiv mod neg pow and_ or_ xor lshift rshift"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _in_result_type(function: Callable[..., Tensor], op: AtenOp, *operands: Any) -> Tensor:
    return function(*map(op.operand, operands))


def _unconverted(function: Callable[..., Any], op: AtenOp, *operands: Any) -> Any:
    return function(*operands)


def _compare(function: Callable[..., Tensor], op: AtenOp, a: Any, b: Any) -> Tensor:
    return function(*op.promoted_operands(a, b))


for _names, _function in _IN_RESULT_TYPE.items():
    translates(_names)(partial(_in_result_type, _function))
for _name in _COMPARISONS:
    translates(f"{_name}.Scalar {_name}.Tensor")(partial(_compare, getattr(operator, _name)))
for _name in ("logical_and", "logical_or", "logical_xor"):
    translates(_name)(partial(_compare, getattr(lm, _name)))
for _name in ("isinf", "isnan", "signbit"):
    translates(_name)(partial(_unconverted, getattr(lm, _name)))
# Python's own operators, on numbers that come from `item()`.
for _name in (*_COMPARISONS, *_ARITHMETIC.split()):
    translates(f"python.{_name}")(partial(_unconverted, getattr(operator, _name)))


@translates("clamp clamp.Tensor")
def clamp(op: AtenOp, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = op.operand(x)
    x = x if min is None else lm.maximum(x, op.operand(min))
    return x if max is None else lm.minimum(x, op.operand(max))


@translates("nextafter")
def next_after(op: AtenOp, x: Tensor, toward: Tensor) -> Tensor:
    return lm.nextafter(lm.astype(x, op.dtype), lm.astype(toward, op.dtype))


@translates("round.decimals")
def round_(op: AtenOp, x: Tensor, *, decimals: int) -> Tensor:
    x, scale = op.operand(x), 10.0 ** abs(decimals)
    return lm.round(x * scale) / scale if decimals >= 0 else lm.round(x / scale) * scale


@translates("where.self")
def where(op: AtenOp, condition: Tensor, a: Any, b: Any) -> Tensor:
    return lm.where(condition, lm.astype(a, op.dtype), lm.astype(b, op.dtype))


@translates("gelu")
def gelu(op: AtenOp, x: Tensor, *, approximate: str = "none") -> Tensor:
    return lm.gelu(x, approximate=approximate == "tanh")


@translates("_local_scalar_dense")
def item(op: AtenOp, x: Tensor) -> Tensor:
    """The number stays in the graph, as a weakly typed scalar with Python's precision."""
    is_float = op.examples[0].is_floating_point()
    if x.dtype != lm.bool:
        x = lm.astype(x, lm.float64 if is_float else lm.int64)
    return Tensor(lm.reshape(x, ()).node, weak=True)


@translates("_assert_async _assert_async.msg _assert_scalar")
def assertion(
    op: AtenOp, condition: Any, assert_msg: str = "an assertion in the model failed"
) -> None:
    op.require(lm.astype(condition, lm.bool), assert_msg)


@translates("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def ignore(op: AtenOp, *args: Any, **kwargs: Any) -> None:
    """PyTorch checks these while it traces, or adds a separate assertion for them."""
