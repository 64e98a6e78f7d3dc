"""The attributes of a user's object that is passed as an argument, as a hashable value.

Such an object is traced into the graph as a constant. By default it is equal only to itself,
whatever its attributes hold, so without this a changed config would get its old program.
"""

import argparse
import inspect
import sys
from collections.abc import Hashable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_VALUES = (int, float, complex, str, bytes, type(None))


class _Identity:
    """Compares an object by identity, and keeps it alive so that no other gets its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def object_state(value: Any) -> Hashable:
    """It changes when any attribute is reassigned, however deep. Arrays count by identity."""
    owner = value.__self__ if inspect.ismethod(value) else value
    if not _has_plain_attributes(owner):
        return None
    state: list[Any] = []
    pending, seen = [owner], set[int]()
    while pending:
        item = pending.pop()
        if isinstance(item, _VALUES):
            state.append((type(item), repr(item)))  # `repr` tells 0.0 from -0.0, and NaN is equal.
        elif id(item) not in seen and (parts := _parts(item)) is not None:
            seen.add(id(item))
            state.append((type(item), len(parts)))
            pending += parts
        else:
            state.append(_Identity(item))
    return tuple(state)


def _parts(item: Any) -> list[Any] | None:
    """What a container or an object holds, or None if it is opaque."""
    if isinstance(item, dict):
        return [*item, *item.values()]
    if isinstance(item, list | tuple | set | frozenset):
        return [*item]
    if not _has_plain_attributes(item):
        return None
    attributes = dict(getattr(item, "__dict__", {}))
    for kind in type(item).__mro__:
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot):
                with suppress(AttributeError):  # A slot may be empty.
                    attributes[name] = slot.__get__(item)
    return [*attributes, *attributes.values()]


def _has_plain_attributes(item: Any) -> bool:
    """Not classes and arrays, nor objects of Lumora or the standard library, such as loggers."""
    package = type(item).__module__.partition(".")[0]
    is_library = package in ("lumora", "numpy") or package in sys.stdlib_module_names
    is_opaque = is_library or isinstance(item, type) or hasattr(item, "__dlpack__")
    return isinstance(item, _NAMESPACES) or not is_opaque
