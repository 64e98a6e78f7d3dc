"""Elementwise operations. Operands are promoted by PyTorch's rules, which are not NumPy's."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

import lumora as lm
from lumora.torch._aten.table import Site, computed_as, translates
from lumora.torch._tensors import DTYPES

_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh bitwise_and.Scalar bitwise_and.Tensor
bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_or.Scalar bitwise_or.Tensor
bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_xor.Scalar bitwise_xor.Tensor
ceil copysign.Scalar copysign.Tensor cos cosh digamma erf erfc erfinv exp exp2 expm1 floor
floor_divide fmod.Scalar fmod.Tensor hypot lgamma log log10 log1p log2 logaddexp logical_and
logical_not logical_or logical_xor maximum minimum reciprocal relu remainder.Scalar remainder.Tensor
round rsqrt sigmoid silu sin sinh sqrt tan tanh trunc"""
_IN_RESULT_TYPE = {name: getattr(lm, name.partition(".")[0]) for name in _SAME_NAME.split()}
_IN_RESULT_TYPE |= {
    "bitwise_not": lm.bitwise_invert,
    "div.Scalar div.Tensor true_divide.Tensor": lm.divide,
    "mul.Scalar mul.Tensor": lm.multiply,
    "fmax": lambda a, b: lm.where((a < b) | lm.isnan(a), b, a),
    "fmin": lambda a, b: lm.where((b < a) | lm.isnan(a), b, a),
    "angle": lambda x: lm.where(lm.isnan(x), x, lm.astype(x < 0, x.dtype) * lm.pi),
    "neg": lm.negative,
    "sign": lambda x: lm.astype(x > 0, lm.int8) - lm.astype(x < 0, lm.int8),  # Of NaN it is 0.
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _in_result_type(function: Callable[..., lm.Tensor], site: Site, *operands: Any) -> lm.Tensor:
    return function(*map(site.operand, operands))


def _as_given(function: Callable[..., Any], site: Site, *operands: Any) -> Any:
    return function(*operands)


def _compare(function: Callable[..., lm.Tensor], site: Site, a: Any, b: Any) -> lm.Tensor:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    dtype = DTYPES[elementwise_dtypes(*site.examples, type_promotion_kind=kind)[1]]
    return function(*(lm.astype(computed_as(x, dtype), dtype) for x in (a, b)))


for _names, _function in _IN_RESULT_TYPE.items():
    translates(_names)(partial(_in_result_type, _function))
for _name in _COMPARISONS:
    translates(f"{_name}.Scalar {_name}.Tensor")(partial(_compare, getattr(operator, _name)))
for _name in ("isinf", "isnan", "signbit", "nextafter"):
    translates(_name)(partial(_as_given, getattr(lm, _name)))
# Python's own, on numbers that come from `item()`.
for _name in (
    *_COMPARISONS,
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "neg",
    "pow",
    "and_",
    "or_",
):
    translates(f"python.{_name}")(partial(_as_given, getattr(operator, _name)))


def _scaled(site: Site, x: Any, factor: Any) -> lm.Tensor:
    is_one = not isinstance(factor, lm.Tensor) and factor == 1
    return site.operand(x) if is_one else site.operand(x) * site.operand(factor)


@translates("add.Scalar add.Tensor")
def add(site: Site, a: Any, b: Any, alpha: Any = 1) -> lm.Tensor:
    return site.operand(a) + _scaled(site, b, alpha)


@translates("sub.Scalar sub.Tensor")
def subtract(site: Site, a: Any, b: Any, alpha: Any = 1) -> lm.Tensor:
    return site.operand(a) - _scaled(site, b, alpha)


@translates("div.Scalar_mode div.Tensor_mode")
def divide(site: Site, a: Any, b: Any, *, rounding_mode: str | None) -> lm.Tensor:
    a, b = site.operand(a), site.operand(b)
    if rounding_mode != "trunc":
        return a // b if rounding_mode else a / b
    return lm.trunc(a / b) if site.example.is_floating_point() else (a - lm.fmod(a, b)) // b


@translates("pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor")
def power(site: Site, base: Any, exponent: Any) -> lm.Tensor:
    base, exponent = site.operand(base), site.operand(exponent)
    if site.dtype == lm.bool:
        return base | ~exponent
    if site.dtype.kind != "i" or not isinstance(site.examples[1], torch.Tensor):
        return base**exponent
    # A negative power of an integer is cut to a whole number.
    return lm.where((exponent < 0) & (lm.abs(base) != 1), 0, base ** lm.abs(exponent))


@translates("clamp clamp.Tensor")
def clamp(site: Site, x: lm.Tensor, min: Any = None, max: Any = None) -> lm.Tensor:
    x = site.operand(x)
    x = x if min is None else lm.maximum(x, site.operand(min))
    return x if max is None else lm.minimum(x, site.operand(max))


@translates("round.decimals")
def round_(site: Site, x: lm.Tensor, *, decimals: int) -> lm.Tensor:
    x, scale = site.operand(x), 10.0 ** abs(decimals)
    return lm.round(x * scale) / scale if decimals >= 0 else lm.round(x / scale) * scale


@translates("where.self")
def where(site: Site, condition: lm.Tensor, a: Any, b: Any) -> lm.Tensor:
    return lm.where(condition, lm.astype(a, site.dtype), lm.astype(b, site.dtype))


@translates("gelu")
def gelu(site: Site, x: lm.Tensor, *, approximate: str = "none") -> lm.Tensor:
    return lm.gelu(x, approximate=approximate == "tanh")


@translates("_local_scalar_dense")
def item(site: Site, x: lm.Tensor) -> lm.Tensor:
    """The number stays in the graph, as wide as Python has it."""
    is_float = site.examples[0].is_floating_point()
    wide = x if x.dtype == lm.bool else lm.astype(x, lm.float64 if is_float else lm.int64)
    return lm.Tensor(lm.reshape(wide, ()).node, weak=True)


@translates("_assert_async _assert_async.msg _assert_scalar")
def assertion(site: Site, holds: Any, assert_msg: str = "an assertion in the model failed") -> None:
    site.translation.checks.append((assert_msg, lm.astype(holds, lm.bool)))


@translates("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def settled(site: Site, *facts: Any, **more: Any) -> None:
    """PyTorch has checked these as it traced, or asserts them apart."""
