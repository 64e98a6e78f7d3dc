"""Mapping over trees of tensors (JAX's pytrees), and naming their leaves."""

from collections.abc import Callable
from typing import Any

from lumora.graph import primitives, trees


def map_tree(fn: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """Apply `fn` to each leaf of `tree`, and to the leaves at the same path in `others`."""
    return map_named(lambda _, *leaves: fn(*leaves), tree, *others)


def named_leaves(tree: Any, /) -> dict[str, Any]:
    """The leaves under their paths, joined by dots as in a PyTorch `state_dict`."""
    found: dict[str, Any] = {}

    def collect(name: str, leaf: Any) -> None:
        primitives.check(name not in found, f"two leaves of a tree have the name {name!r}")
        found[name] = leaf

    map_named(collect, tree)
    return found


def map_named(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """As `map_tree`, with each leaf's name first. The order of a dict's keys does not matter."""
    results = []

    def visit(path: tuple[str, ...], subtrees: list[Any]) -> None:
        name, children = ".".join(path), [trees.children(x) for x in subtrees]
        if all(x is None for x in children):
            results.append(fn(name, *subtrees))
            return
        branches = [x for x in children if x is not None]
        if len(branches) < len(children) or any(set(x) != set(branches[0]) for x in branches):
            found = " against ".join("a leaf" if x is None else str(list(x)) for x in children)
            primitives.check(False, f"trees differ at {repr(name) if path else 'the top'}: {found}")
        for key in branches[0]:
            visit((*path, str(key)), [x[key] for x in branches])

    visit((), [tree, *others])
    return trees.unflatten(trees.flatten(tree)[1], results)
