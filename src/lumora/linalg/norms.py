"""Norms of vectors and of matrices. None overflows unless its result does."""

import math
import numbers

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.linalg.jacobi import svdvals
from lumora.linalg.matrices import matrices
from lumora.linalg.scaling import l2_norm, max_abs
from lumora.ops.axes import Axes, as_axes
from lumora.ops.lifting import floating


@floating
def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    axes = as_axes("vector_norm", axis, x.ndim)
    check(isinstance(ord, numbers.Real), f"vector_norm: ord cannot be {ord!r}", DTypeError)
    sizes = ops.abs(x)
    if ord == 2:
        norm = l2_norm(x, axes)
    elif ord in (0, 1):
        norm = ops.sum(sizes if ord else x != 0, axis=axes, dtype=x.dtype, keepdims=True)
    else:
        norm = max_abs(x, axes) if ord > 0 else ops.min(sizes, axis=axes, keepdims=True)
        if math.isfinite(ord):
            scale = ops.where((norm > 0) & (norm < math.inf), norm, 1)
            total = ops.sum((sizes / scale) ** float(ord), axis=axes, keepdims=True)
            norm = total ** (1 / float(ord)) * scale
    return norm if keepdims else ops.squeeze(norm, axes)


@floating
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    x = matrices("matrix_norm", x)
    orders = ("fro", "nuc", 1, 2, math.inf, -1, -2, -math.inf)
    check(ord in orders, f"matrix_norm: ord is one of {orders}, not {ord!r}")
    if ord == "fro":
        norm = vector_norm(x, axis=(-2, -1))
    elif isinstance(ord, str):
        norm = ops.sum(svdvals(x), axis=-1)
    else:
        summed = -2 if abs(ord) == 1 else -1
        sizes = svdvals(x) if abs(ord) == 2 else ops.sum(ops.abs(x), axis=summed)
        norm = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    return norm[..., None, None] if keepdims else norm
