"""The functions behind the operators and methods of `Tensor`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops import (
    arithmetic,
    bitwise,
    indexing,
    inspection,
    logic,
    placement,
    products,
    promotion,
    reductions,
    shapes,
    updates,
)
from lumora.ops.power import pow


def _unpacked(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


def reshape_method(x: Tensor, *shape: Any) -> Tensor:
    """`x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return shapes.reshape(x, _unpacked(shape))


def transpose_method(x: Tensor, *axes: Any) -> Tensor:
    """As in NumPy: the new order of all axes, reversed if none is given."""
    return shapes.permute_dims(x, _unpacked(axes) if axes else range(x.ndim)[::-1])


def index_method(x: Tensor) -> int:
    is_index = not x.shape and x.dtype in dtypes.INTEGERS
    check(is_index, f"index: {x.dtype}{x.shape} is not one integer", DTypeError)
    return int(x)


def complex_method(x: Tensor) -> complex:
    return complex(x.item())


def setitem_method(x: Tensor, subscript: Any, values: Any) -> None:
    check(False, "a tensor cannot be changed: use x = x.at[index].set(values)", DTypeError)


def _for_numpy(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`numpy.sum(x)` and its like call the method, with `out` and perhaps `dtype` as None."""

    @wraps(reduction)
    def method(x: Tensor, *args: Any, **settings: Any) -> Tensor:
        return reduction(
            x, *args, **{k: value for k, value in settings.items() if value is not None}
        )

    return method


_FUNCTIONS: list[Callable[..., Any]] = [
    *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide, pow),
    *(arithmetic.floor_divide, arithmetic.remainder, products.matmul),
    *(arithmetic.negative, arithmetic.positive, arithmetic.abs),
    *(bitwise.bitwise_and, bitwise.bitwise_or, bitwise.bitwise_xor, bitwise.bitwise_invert),
    *(bitwise.bitwise_left_shift, bitwise.bitwise_right_shift),
    *(logic.less, logic.less_equal, logic.equal, logic.not_equal),
    *map(_for_numpy, (reductions.sum, reductions.prod, reductions.mean, reductions.max)),
    *map(_for_numpy, (reductions.min, reductions.any, reductions.all)),
    *(promotion.asarray, promotion.astype, promotion.assigned, indexing.getitem),
    *(reshape_method, transpose_method, products.matrix_transpose),
    *(index_method, complex_method, setitem_method),
    *(inspection.namespace, placement.device_of, placement.to_device),
]
BY_NAME = {function.__name__: function for function in _FUNCTIONS} | {"at": updates.At}
