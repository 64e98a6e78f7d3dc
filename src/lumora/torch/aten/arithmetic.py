"""Addition, subtraction, multiplication, division and powers.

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
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates
from lumora.torch.tensors import HALF_DTYPES


def _is_scalar(op: AtenOp, position: int) -> bool:
    """Whether PyTorch passes this argument to its kernel as one number, and not as a tensor."""
    example = op.examples[position]
    if not isinstance(example, torch.Tensor):
        return True
    return example.is_cpu and all(isinstance(size, int) and size == 1 for size in example.shape)


def _unrounded_if_scalar(op: AtenOp, position: int, x: Any) -> Tensor:
    return op.unrounded_operand(x) if _is_scalar(op, position) else op.operand(x)


def _unrounded_if_cuda_scalar(op: AtenOp, position: int, x: Any) -> Tensor:
    return _unrounded_if_scalar(op, position, x) if op.example.is_cuda else op.operand(x)


def _addends(op: AtenOp, a: Any, b: Any, alpha: Any) -> tuple[Tensor, Tensor]:
    """`a` and `alpha * b`, each rounded as the table above says."""
    a, b = _unrounded_if_cuda_scalar(op, 0, a), _unrounded_if_cuda_scalar(op, 1, b)
    if not isinstance(alpha, Tensor) and alpha == 1:
        return a, b
    return a, b * (op.unrounded_operand(alpha) if op.example.is_cuda else op.operand(alpha))


@translates("add.Scalar add.Tensor")
def add(op: AtenOp, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return lm.add(*_addends(op, a, b, alpha))


@translates("sub.Scalar sub.Tensor")
def subtract(op: AtenOp, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return lm.subtract(*_addends(op, a, b, alpha))


@translates("mul.Scalar mul.Tensor")
def multiply(op: AtenOp, a: Any, b: Any) -> Tensor:
    return _unrounded_if_cuda_scalar(op, 0, a) * _unrounded_if_scalar(op, 1, b)


def _require_nonzero(op: AtenOp, divisor: Any) -> None:
    """Lumora's integer division by zero gives zero, where PyTorch's raises on the CPU."""
    is_data = isinstance(divisor, Tensor | int)  # A size that is 0 is never symbolic.
    if is_data and op.dtype.kind in "iu" and op.example.is_cpu and 0 not in op.shape:
        op.require(divisor != 0, "ZeroDivisionError: an integer is divided by zero")


@translates("div.Scalar div.Tensor div.Scalar_mode div.Tensor_mode true_divide.Tensor")
def divide(op: AtenOp, a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    _require_nonzero(op, b)
    a, b = op.operand(a), _unrounded_if_scalar(op, 1, b)
    if rounding_mode is None:
        return a / b
    # Unless the divisor is a scalar, the steps before the final rounding are in the half type too.
    in_halves = op.dtype in HALF_DTYPES and not _is_scalar(op, 1)
    if rounding_mode == "floor":
        return _floor_divide_halves(op, a, b) if in_halves else a // b
    if op.example.is_floating_point():
        return lm.trunc(op.operand(a / b) if in_halves else a / b)
    return (a - lm.fmod(a, b)) // b


@translates("floor_divide")
def floor_divide(op: AtenOp, a: Any, b: Any) -> Tensor:
    return divide(op, a, b, rounding_mode="floor")


def _floor_divide_halves(op: AtenOp, a: Tensor, b: Tensor) -> Tensor:
    """Python's float `//`, with each step rounded to the half type as PyTorch does."""
    modulus = lm.fmod(a, b)
    quotient = op.operand(op.operand(a - modulus) / b)
    signs_differ = (modulus != 0) & ((modulus < 0) != (b < 0))
    quotient = op.operand(lm.where(signs_differ, quotient - 1, quotient))
    whole = lm.floor(quotient)
    whole = lm.where(quotient - whole > 0.5, whole + 1, whole)
    return lm.where(b == 0, a / b, lm.where(quotient == 0, lm.copysign(0, a / b), whole))


@translates("fmod.Scalar fmod.Tensor")
def fmod(op: AtenOp, a: Any, b: Any) -> Tensor:
    _require_nonzero(op, b)
    return lm.fmod(op.operand(a), op.operand(b))


@translates("remainder.Scalar remainder.Scalar_Tensor remainder.Tensor")
def remainder(op: AtenOp, a: Any, b: Any) -> Tensor:
    _require_nonzero(op, b)
    a = op.operand(a)
    modulus = a % op.operand(b)
    # PyTorch gives a zero the sign of the dividend, and NumPy that of the divisor.
    is_float = op.example.is_floating_point()
    return lm.where(modulus == 0, lm.copysign(modulus, a), modulus) if is_float else modulus


@translates("pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor")
def power(op: AtenOp, base: Any, exponent: Any) -> Tensor:
    constant = exponent if isinstance(exponent, int | float) else None
    base, exponent = op.operand(base), op.operand(exponent)
    if op.dtype == lm.bool:
        return base | ~exponent
    # PyTorch has special kernels for these exponents, except for float16 on the CPU.
    has_special_cases = op.dtype != lm.float16 or op.example.is_cuda
    if has_special_cases and constant in (0.5, -0.5):  # Roots differ from powers at -0 and -inf.
        return lm.sqrt(base) if constant == 0.5 else lm.rsqrt(base)
    if has_special_cases and constant in (3, -2) and op.dtype in HALF_DTYPES:
        square = op.operand(base * base)
        return square * base if constant == 3 else 1 / square
    if op.dtype.kind != "i" or not isinstance(op.examples[1], torch.Tensor):
        return base**exponent
    # A negative power of an integer truncates to zero, unless the base is 1 or -1.
    return lm.where((exponent < 0) & (lm.abs(base) != 1), 0, base ** lm.abs(exponent))
