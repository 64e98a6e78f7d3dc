"""The functions behind the operators and methods of `Tensor`."""

from collections.abc import Callable, Sequence
from typing import Any

from lumora.graph.tensor import Tensor
from lumora.ops import arithmetic, bitwise, indexing, logic, products, promotion, reductions, shapes
from lumora.ops.power import pow


def _unpacked(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


def reshape_method(x: Tensor, *shape: Any) -> Tensor:
    """`x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return shapes.reshape(x, _unpacked(shape))


def transpose_method(x: Tensor, *axes: Any) -> Tensor:
    """As in NumPy: the new order of all axes, reversed if none is given."""
    return shapes.permute_dims(x, _unpacked(axes) if axes else range(x.ndim)[::-1])


_FUNCTIONS: list[Callable[..., Any]] = [
    *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide, pow),
    *(arithmetic.floor_divide, arithmetic.remainder, products.matmul),
    *(arithmetic.negative, arithmetic.positive, arithmetic.abs),
    *(bitwise.bitwise_and, bitwise.bitwise_or, bitwise.bitwise_xor, bitwise.bitwise_invert),
    *(bitwise.bitwise_left_shift, bitwise.bitwise_right_shift),
    *(logic.less, logic.less_equal, logic.equal, logic.not_equal),
    *(reductions.sum, reductions.prod, reductions.mean, reductions.max, reductions.min),
    *(reductions.any, reductions.all),
    *(promotion.asarray, promotion.astype, promotion.assigned, indexing.getitem),
    *(reshape_method, transpose_method, products.matrix_transpose),
]
BY_NAME = {function.__name__: function for function in _FUNCTIONS} | {"at": indexing.At}
