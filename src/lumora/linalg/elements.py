"""`diagonal`, `trace`, `outer` and `cross`, which only select and multiply elements."""

from typing import Any

from lumora import ops
from lumora.graph import greatest, least
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.linalg.matrices import matrices
from lumora.ops.axes import as_axis, as_int
from lumora.ops.promotion import Operand, cast, common_type, compute_type, tensor


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A positive `offset` picks a diagonal above the main one."""
    x, offset = matrices("diagonal", x), as_int("diagonal", offset)
    row, column = max(-offset, 0), max(offset, 0)
    size = greatest(0, least(x.shape[-2] - row, x.shape[-1] - column))
    if size == 0:
        return ops.zeros((*x.shape[:-2], 0), dtype=x.dtype)
    return x[..., ops.arange(row, row + size), ops.arange(column, column + size)]


def trace(x: Operand, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return ops.sum(diagonal(matrices("trace", x), offset=offset), axis=-1, dtype=dtype)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    a, b = tensor("outer", x1), tensor("outer", x2)
    check(a.ndim == b.ndim == 1, f"outer: needs two vectors, not {a.shape} and {b.shape}")
    return a[:, None] * b


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    given = [tensor("cross", x) for x in (x1, x2)]
    dtype = common_type(given)
    a, b = (
        ops.moveaxis(cast(x, compute_type(dtype)), as_axis("cross", axis, x.ndim), -1)
        for x in given
    )
    fits = a.shape[-1] == b.shape[-1] == 3
    check(fits, f"cross: needs vectors of 3 elements, not {a.shape[-1]} and {b.shape[-1]}")
    second, third = ops.arange(1, 4) % 3, ops.arange(2, 5) % 3
    product = a[..., second] * b[..., third] - a[..., third] * b[..., second]
    return ops.moveaxis(cast(product, dtype), -1, axis)
