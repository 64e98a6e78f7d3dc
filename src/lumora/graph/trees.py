"""Pytrees, as in JAX: arrays nested in tuples, named tuples, dataclasses, lists and dicts."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

from lumora.errors import LumoraError

MAX_DEPTH = 100  # Catches a cycle well before Python's recursion limit does.
# None for a leaf; otherwise the container's type, its keys, and its children's structures.
Structure: TypeAlias = tuple[type, tuple[Any, ...], tuple["Structure", ...]] | None


def children(tree: Any, depth: int = 0) -> dict[Any, Any] | None:
    """A container's items by key, or None for a leaf. `None` itself is an empty container."""
    if depth > MAX_DEPTH:
        raise LumoraError(f"arrays are nested over {MAX_DEPTH} deep, or in a cycle: flatten them")
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {} if tree is None else None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of `tree` in order, and the structure from which `unflatten` rebuilds it."""
    leaves: list[Any] = []

    def visit(part: Any, depth: int) -> Structure:
        if (items := children(part, depth)) is None:
            leaves.append(part)
            return None
        return type(part), tuple(items), tuple(visit(x, depth + 1) for x in items.values())

    return leaves, visit(tree, 0)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    leaves = iter(leaves)  # The calls for the children share this iterator.
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    values = [next(leaves) if part is None else unflatten(part, leaves) for part in parts]
    if kind is tuple or kind is list:
        return kind(values)
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)(values)
    if kind is type(None):
        return None
    tree: Any = kind.__new__(kind)
    for name, value in zip(keys, values, strict=True):
        # A dataclass may be frozen, or check its fields in ways that a traced tensor fails.
        (kind.__setitem__ if issubclass(kind, dict) else object.__setattr__)(tree, name, value)
    return tree
