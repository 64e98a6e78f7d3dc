"""Python's collector, whose default pace takes a quarter of a compile's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 50_000


@contextmanager
def seldom_collected() -> Iterator[None]:
    """Only the first of several threads changes the setting, and so it alone puts it back."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
