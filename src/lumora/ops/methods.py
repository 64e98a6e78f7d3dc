"""The operators and methods of `Tensor` that are not simply public functions of `lumora.ops`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops import inspection, placement, promotion, reductions, shapes, ufuncs, updates
from lumora.ops.indexing import getitem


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


def setitem_method(x: Tensor, subscript: Any, values: Any) -> None:
    check(False, "a tensor cannot be changed: use x = x.at[index].set(values)", DTypeError)


def _for_numpy(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`numpy.sum(x)` and its like call the method, with `out` and perhaps `dtype` as None."""

    @wraps(reduction)
    def method(x: Tensor, *args: Any, **settings: Any) -> Tensor:
        given = {name: value for name, value in settings.items() if value is not None}
        return reduction(x, *args, **given)

    return method


_REDUCTIONS = ("sum", "prod", "mean", "max", "min", "any", "all")
BY_NAME: dict[str, Callable[..., Any]] = {
    **{name: _for_numpy(getattr(reductions, name)) for name in _REDUCTIONS},
    **{f.__name__: f for f in (reshape_method, transpose_method, index_method, setitem_method)},
    **{f.__name__: f for f in (getitem, promotion.assigned, inspection.namespace)},
    **{f.__name__: f for f in (placement.device_of, placement.to_device)},
    "array_ufunc": ufuncs.array_ufunc,
    "at": updates.IndexUpdater,
}
