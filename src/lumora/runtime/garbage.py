"""Python's collector, whose default pace takes a quarter of a compile's time."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_ALLOCATIONS = 50_000
_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_less_garbage_collection(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Only the first of several threads changes the setting, and so it alone puts it back."""

    # Not a `contextmanager`, which sets attributes on exceptions, and those may be frozen.
    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        before = gc.get_threshold()
        if not 0 < before[0] < _ALLOCATIONS:
            return function(*args, **kwargs)
        gc.set_threshold(_ALLOCATIONS)
        try:
            return function(*args, **kwargs)
        finally:
            gc.set_threshold(*before)

    return wrapped
