"""Products of matrices."""

import math

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import is_float
from lumora.onnx.folding import bounds
from lumora.onnx.operators import integer
from lumora.onnx.operators.shapes import transpose
from lumora.onnx.table import operator, require
from lumora.onnx.values import Dequantized, Value, widened

_EXACT = 2**31 // 255**2  # Terms whose sum fits in int32, whatever the codes.


def is_quantized(x: Value, *summed: int) -> bool:
    """Whether a sum over these axes of `x` can be taken of its codes, and scaled afterwards."""
    if not isinstance(x, Dequantized):
        return False
    length = math.prod(bounds(x.shape[axis])[1] for axis in summed)
    is_even = all(x.scale.shape[axis] == x.zero.shape[axis] == 1 for axis in summed)
    return is_even and length <= _EXACT


@operator("MatMul")
def matmul(a: Value, b: Value) -> Tensor:
    if min(len(a.shape), len(b.shape)) > 1 and is_quantized(a, -1) and is_quantized(b, -2):
        total = integer.matmul(a.codes, a.zero, b.codes, b.zero)
        return total.astype(lm.float32) * (a.scale * b.scale)
    return widened(a) @ widened(b)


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
    y = _times(matmul(a, transpose(b) if transB else b), alpha)
    return y if c is None or beta == 0 else y + lm.broadcast_to(_times(c, beta), y.shape)


def _times(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return (x if is_float(x.dtype) else x.astype(lm.float64)) * factor


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return lm.einsum(equation, *operands)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return lm.linalg.det(x)
