"""Running Python's garbage collector less often: by default it takes a quarter of a compile."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_ALLOCATIONS = 50_000  # Between collections. Compiling allocates many nodes, and frees few.
# Young collections for each that also scans older objects, which are mostly modules and weights.
_YOUNG_COLLECTIONS = 200
_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_less_garbage_collection(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Raise the collector's threshold while `function` runs.

    Among nested or concurrent calls, only the first changes the threshold and restores it.
    """

    # Not a `contextmanager`, which sets attributes on exceptions, and those may be frozen.
    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        before = gc.get_threshold()
        if not 0 < before[0] < _ALLOCATIONS:
            return function(*args, **kwargs)
        gc.set_threshold(_ALLOCATIONS, _YOUNG_COLLECTIONS)
        try:
            return function(*args, **kwargs)
        finally:
            gc.set_threshold(*before)

    return wrapped
