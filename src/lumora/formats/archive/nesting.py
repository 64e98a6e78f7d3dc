"""How a function's arguments and results nest, as JSON.

A leaf is the name of a port, or `{"fixed": text}` for a setting that the graph was traced with.
Anything else is `{kind: [[key, part], ...]}`.
"""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from lumora.errors import DTypeError, LumoraError
from lumora.formats.archive.decoding import expect, text
from lumora.graph import trees

_KINDS = ("tuple", "list", "dict", "record", "none")
MOST_DEPTH = 64


def describe(structure: trees.Structure, path: str, leaf: Callable[[str], Any]) -> Any:
    """`leaf` describes the next leaf, given a name for it."""
    if structure is None:
        return leaf(path)
    kind, keys, parts = structure
    keys = getattr(kind, "_fields", keys)
    if any(type(key) not in (str, int) for key in keys):
        raise DTypeError(f"{path or 'the result'}: a file holds only keys that are str or int")
    if kind is type(None) or issubclass(kind, list | dict):
        label = "list" if issubclass(kind, list) else "dict" if issubclass(kind, dict) else "none"
    else:
        label = "tuple" if issubclass(kind, tuple) and not hasattr(kind, "_fields") else "record"
    names = (
        f"{path}.{key}" if path else key if type(key) is str else f"output_{key}" for key in keys
    )
    described = map(lambda part, name: describe(part, name, leaf), parts, names)
    return {label: [*map(list, zip(keys, described, strict=True))]}


def ports(nest: Any, depth: int = 0) -> Iterator[str]:
    """The names in a nest, in order. This also checks its form."""
    if isinstance(nest, str):
        yield text(nest)
        return
    expect(depth < MOST_DEPTH, f"arguments nest over {MOST_DEPTH} deep")
    ((kind, parts),) = nest.items()
    if kind == "fixed":
        expect(isinstance(parts, str) and parts.isprintable(), "a setting is not text")
        return
    expect(kind in _KINDS, "arguments nest in an unknown way")
    for key, part in parts:
        expect(type(key) is int or text(key) == key, "a key is neither text nor a number")
        yield from ports(part, depth + 1)


def take_apart(nest: Any, value: Any, path: str, found: dict[str, Any]) -> None:
    """Put each of `value`'s leaves into `found`, under its port's name."""
    if isinstance(nest, str):
        found[nest] = value
        return
    ((kind, parts),) = nest.items()
    if kind == "fixed":
        if repr(value) != parts:
            raise LumoraError(f"{path} was exported as {parts}, and cannot be {value!r}")
        return
    given = value._asdict() if hasattr(value, "_asdict") else trees.children(value)
    keys = [key for key, _ in parts]
    if given is not None and kind != "dict" and isinstance(value, tuple | list):
        given = dict(zip(keys, value, strict=True)) if len(value) == len(keys) else None
    if given is None or set(given) != set(keys):
        wanted = "None" if kind == "none" else f"a {kind} with the entries {keys}"
        raise DTypeError(f"{path} must be {wanted}, as when it was exported")
    for key, part in parts:
        take_apart(part, given[key], f"{path}.{key}", found)


def put_together(nest: Any, values: Mapping[str, Any]) -> Any:
    """Named tuples and dataclasses come back as named tuples: a file holds no class."""
    if isinstance(nest, str):
        return values[nest]
    ((kind, parts),) = nest.items()
    if kind in ("none", "fixed"):
        return None
    items = {key: put_together(part, values) for key, part in parts}
    if kind == "record":
        return _record(tuple(items))(*items.values())
    return items if kind == "dict" else (tuple if kind == "tuple" else list)(items.values())


@cache
def _record(fields: tuple[str, ...]) -> Any:
    return namedtuple("Record", fields, rename=True)
