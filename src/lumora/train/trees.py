"""Working on every leaf of a tree of tensors."""

from collections.abc import Callable
from typing import Any

from lumora.graph import primitives, trees


def map_tree(fn: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """A tree like `tree`, of what `fn` makes of each leaf and of those at its place in `others`."""
    return map_named(lambda _, *leaves: fn(*leaves), tree, *others)


def named_leaves(tree: Any, /) -> dict[str, Any]:
    """The leaves under their paths, joined by dots as in a PyTorch `state_dict`."""
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> None:
        primitives.check(name not in found, f"two leaves of a tree have the name {name!r}")
        found[name] = leaf

    map_named(note, tree)
    return found


def map_named(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """As `map_tree`, with each leaf's name first. The order of a dict's keys does not matter."""
    results = []

    def visit(path: tuple[str, ...], parts: list[Any]) -> None:
        name, levels = ".".join(path), [trees.children(part) for part in parts]
        keys = [None if level is None else set(level) for level in levels]
        if any(found != keys[0] for found in keys):
            held = ["a leaf" if level is None else str(list(level)) for level in levels]
            place = repr(name) if path else "the top"
            primitives.check(False, f"trees differ at {place}: {' against '.join(held)}")
        if levels[0] is None:
            results.append(fn(name, *parts))
        for key in levels[0] or ():
            visit((*path, str(key)), [level[key] for level in levels if level])

    visit((), [tree, *others])
    return trees.unflatten(trees.flatten(tree)[1], results)
