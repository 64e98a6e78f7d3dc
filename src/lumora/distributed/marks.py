"""What a program says of its own distribution. On any device but a mesh, a mark does nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import lumora as lm
from lumora.graph import Node, primitives, trees

MARK = "mark"  # Its label also has the mark for the value, and that for the value's gradient.
SPLITTING_AXES = ("data", "tensor")


class Wish(NamedTuple):
    """`choices` are axes, counted from the end so that `vmap` keeps them. None means whole."""

    mesh_axis: str
    choices: tuple[int, ...] | None
    name: str
    optional: bool


class Move(NamedTuple):
    source: int
    target: int
    mesh_axis: str = "pipeline"


def split(tree: Any, /, *, name: str = "", optional: bool = False, **axes: Any) -> Any:
    """The same tensors, each split along the axis given for `data` and that for `tensor`.

    An axis of None keeps them whole, and of several axes the first that divides is taken. If none
    does, that is an error which has the `name`, or with `optional` only a warning.
    """
    unknown = set(axes) - set(SPLITTING_AXES)
    primitives.check(not unknown, f"split: takes data and tensor, not {', '.join(unknown)}")

    def mark(x: Node) -> Node:
        for mesh_axis, given in axes.items():
            wish = Wish(mesh_axis, _from_the_end(given, x), name or "a tensor", optional)
            x = marked(x, wish, wish._replace(optional=True))
        return x

    return _each(mark, tree)


def stage(tree: Any, number: int, /) -> Any:
    """The same tensors, handed from the stage before to the pipeline's stage of that number."""
    is_valid = isinstance(number, int) and number > 0
    primitives.check(is_valid, f"stage: the number must be 1 or more, not {number!r}")
    return _each(lambda x: moved(x, number - 1, number), tree)


def marked(x: Node, forward: Wish | Move, backward: Wish | Move) -> Node:
    return primitives.call((MARK, forward, backward), x, [x])


def moved(x: Node, source: int, target: int) -> Node:
    return marked(x, Move(source, target), Move(target, source))


def mark_of(node: Node) -> Any:
    return node.attr[1] if node.op == "call" and node.attr[0] == MARK else None


def _from_the_end(given: Any, x: Node) -> tuple[int, ...] | None:
    if given is None:
        return None
    choices, rank = given if isinstance(given, tuple) else (given,), len(x.shape)
    is_valid = bool(choices) and all(isinstance(a, int) and -rank <= a < rank for a in choices)
    primitives.check(is_valid, f"split: a tensor of the shape {x.shape} has no axis {given!r}")
    return tuple(axis % rank - rank for axis in choices)


def _each(mark: Callable[[Node], Node], tree: Any) -> Any:
    leaves, structure = trees.flatten(tree)
    results = [lm.Tensor(lm.asarray(leaf).node) for leaf in leaves]
    for x in results:
        x.node = mark(x.node)  # Outside a trace, a new tensor would take the value and drop this.
    return trees.unflatten(structure, results)
