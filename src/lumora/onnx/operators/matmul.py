"""Matrix products, Einsum and Det."""

import math

import lumora as lm
from lumora import Tensor
from lumora.graph import high
from lumora.onnx.operators import int8
from lumora.onnx.operators.shapes import transpose
from lumora.onnx.table import operator, require, to_float
from lumora.onnx.values import DequantizedTensor, Value, upcast

_MAX_INT32_TERMS = 2**31 // 255**2  # A sum of this many 8-bit products fits in int32.


def can_sum_in_int8(x: Value, *axes: int) -> bool:
    """Whether a sum over these axes of `x` can use its 8-bit data, and be scaled afterwards."""
    if not isinstance(x, DequantizedTensor):
        return False
    length = math.prod(high(x.shape[axis]) for axis in axes)
    has_one_scale = all(x.scale.shape[axis] == x.zero.shape[axis] == 1 for axis in axes)
    return has_one_scale and length <= _MAX_INT32_TERMS


@operator("MatMul")
def matmul(a: Value, b: Value) -> Tensor:
    if min(len(a.shape), len(b.shape)) > 1 and can_sum_in_int8(a, -1) and can_sum_in_int8(b, -2):
        total = int8.matmul(a.data, a.zero, b.data, b.zero)
        return total.astype(lm.float32) * (a.scale * b.scale)
    return upcast(a) @ upcast(b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
) -> Tensor:
    require(len(b.shape) == 2, f"needs a matrix, not {b.shape}")
    if transA and (rank := len(a.shape)) > 1:
        a = transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2])
    y = _scale(matmul(a, transpose(b) if transB else b), alpha)
    return y if c is None or beta == 0 else y + lm.broadcast_to(_scale(c, beta), y.shape)


def _scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else to_float(x) * factor


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return lm.einsum(equation, *operands)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return lm.linalg.det(x)
