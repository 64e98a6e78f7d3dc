"""Sums, products, quotients and powers.

PyTorch rounds an operand to the result's type before it computes, so bfloat16 `x + 1.3` adds
1.296875. Some kernels instead keep a scalar in float32, depending on the tensors' device:

| Operand | CPU tensors | CUDA tensors |
|---|---|---|
| `add`, `sub`: either operand, and `alpha` | rounded | kept |
| `mul`: the first operand | rounded | kept |
| `mul`, `div` in any mode: the second operand | kept | kept |
"""

from typing import Any

import torch

import lumora as lm
from lumora.torch.aten.table import Site, translates
from lumora.torch.tensors import HALVES


def _is_scalar(site: Site, position: int) -> bool:
    """Whether PyTorch passes this argument to its kernel as one number, and not as a tensor."""
    example = site.examples[position]
    if not isinstance(example, torch.Tensor):
        return True
    return example.is_cpu and all(isinstance(size, int) and size == 1 for size in example.shape)


def _kept_if_scalar(site: Site, position: int, x: Any) -> lm.Tensor:
    return site.unrounded(x) if _is_scalar(site, position) else site.operand(x)


def _kept_on_cuda(site: Site, position: int, x: Any) -> lm.Tensor:
    return _kept_if_scalar(site, position, x) if site.example.is_cuda else site.operand(x)


def _terms(site: Site, a: Any, b: Any, alpha: Any) -> tuple[lm.Tensor, lm.Tensor]:
    a, b = _kept_on_cuda(site, 0, a), _kept_on_cuda(site, 1, b)
    if not isinstance(alpha, lm.Tensor) and alpha == 1:
        return a, b
    return a, b * (site.unrounded(alpha) if site.example.is_cuda else site.operand(alpha))


@translates("add.Scalar add.Tensor")
def add(site: Site, a: Any, b: Any, alpha: Any = 1) -> lm.Tensor:
    return lm.add(*_terms(site, a, b, alpha))


@translates("sub.Scalar sub.Tensor")
def subtract(site: Site, a: Any, b: Any, alpha: Any = 1) -> lm.Tensor:
    return lm.subtract(*_terms(site, a, b, alpha))


@translates("mul.Scalar mul.Tensor")
def multiply(site: Site, a: Any, b: Any) -> lm.Tensor:
    return _kept_on_cuda(site, 0, a) * _kept_if_scalar(site, 1, b)


def _require_divisor(site: Site, divisor: Any) -> None:
    """Lumora's integer division by zero gives zero, where PyTorch's raises on the CPU."""
    is_data = isinstance(divisor, lm.Tensor | int)  # A size that is 0 is never symbolic.
    if is_data and site.dtype.kind in "iu" and site.example.is_cpu and 0 not in site.shape:
        site.require(divisor != 0, "ZeroDivisionError: an integer is divided by zero")


@translates("div.Scalar div.Tensor div.Scalar_mode div.Tensor_mode true_divide.Tensor")
def divide(site: Site, a: Any, b: Any, *, rounding_mode: str | None = None) -> lm.Tensor:
    _require_divisor(site, b)
    a, b = site.operand(a), _kept_if_scalar(site, 1, b)
    if rounding_mode is None:
        return a / b
    # Unless the divisor is a scalar, the steps before the final rounding are in the half type too.
    in_halves = site.dtype in HALVES and not _is_scalar(site, 1)
    if rounding_mode == "floor":
        return _floor_divide_halves(site, a, b) if in_halves else a // b
    if site.example.is_floating_point():
        return lm.trunc(site.operand(a / b) if in_halves else a / b)
    return (a - lm.fmod(a, b)) // b


@translates("floor_divide")
def floor_divide(site: Site, a: Any, b: Any) -> lm.Tensor:
    return divide(site, a, b, rounding_mode="floor")


def _floor_divide_halves(site: Site, a: lm.Tensor, b: lm.Tensor) -> lm.Tensor:
    """Python's method, with each step rounded. A large quotient is therefore not exact."""
    rest = lm.fmod(a, b)
    nearly = site.operand(site.operand(a - rest) / b)
    nearly = site.operand(lm.where((rest != 0) & ((rest < 0) != (b < 0)), nearly - 1, nearly))
    whole = lm.floor(nearly)
    whole = lm.where(nearly - whole > 0.5, whole + 1, whole)
    return lm.where(b == 0, a / b, lm.where(nearly == 0, lm.copysign(0, a / b), whole))


@translates("fmod.Scalar fmod.Tensor")
def fmod(site: Site, a: Any, b: Any) -> lm.Tensor:
    _require_divisor(site, b)
    return lm.fmod(site.operand(a), site.operand(b))


@translates("remainder.Scalar remainder.Scalar_Tensor remainder.Tensor")
def remainder(site: Site, a: Any, b: Any) -> lm.Tensor:
    _require_divisor(site, b)
    a = site.operand(a)
    rest = a % site.operand(b)
    # PyTorch gives a zero the sign of the dividend, and NumPy that of the divisor.
    is_float = site.example.is_floating_point()
    return lm.where(rest == 0, lm.copysign(rest, a), rest) if is_float else rest


@translates("pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor")
def power(site: Site, base: Any, exponent: Any) -> lm.Tensor:
    fixed = exponent if isinstance(exponent, int | float) else None
    base, exponent = site.operand(base), site.operand(exponent)
    if site.dtype == lm.bool:
        return base | ~exponent
    # PyTorch has kernels of their own for these exponents, except for float16 on the CPU.
    has_kernels = site.dtype != lm.float16 or site.example.is_cuda
    if has_kernels and fixed in (0.5, -0.5):  # Roots differ from powers at -0 and -inf.
        return lm.sqrt(base) if fixed == 0.5 else lm.rsqrt(base)
    if has_kernels and fixed in (3, -2) and site.dtype in HALVES:
        square = site.operand(base * base)
        return square * base if fixed == 3 else 1 / square
    if site.dtype.kind != "i" or not isinstance(site.examples[1], torch.Tensor):
        return base**exponent
    # A negative power of an integer is cut to a whole number.
    return lm.where((exponent < 0) & (lm.abs(base) != 1), 0, base ** lm.abs(exponent))
