"""Interning: equal values are one object, so they are compared and hashed by identity, in C."""

import os
import threading
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

_objects: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
# Without it, two threads could each keep an object of their own, and the two would be unequal.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def intern(key: Hashable, new: _T) -> _T:
    """The live object that is stored under `key`. If there is none, `new` is stored."""
    with _lock:
        found: _T = _objects.setdefault(key, new)
    return found


class Interned(type):
    """A metaclass whose constructors return the existing instance with the same `identity`.

    Instances must not be changed, and their constructors' arguments must be hashable.
    """

    @lru_cache(maxsize=1 << 14)  # noqa: B019  (it holds classes, which live for ever anyway)
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        new = super().__call__(*args, **kwargs)
        return intern(new.identity, new)
