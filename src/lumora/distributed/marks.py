"""`split` and `stage`: the annotations by which a program says how it should be distributed.

A mark is an identity `call` node, labelled `(MARK, for the value, for its cotangent)`. Its VJP
swaps the two annotations. On any device but a mesh, a mark does nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import lumora as lm
from lumora.graph import Node, primitives, trees

MARK = "mark"
SHARDING_AXES = ("data", "tensor")


class ShardingHint(NamedTuple):
    """Shard along the first of `axes` that divides, or replicate if that is None.

    The axes are negative, counted from the end, so that they still hold under `vmap`.
    """

    mesh_axis: str
    axes: tuple[int, ...] | None
    name: str
    optional: bool


class StageBoundary(NamedTuple):
    source: int
    target: int
    mesh_axis: str = "pipeline"


def split(tree: Any, /, *, name: str = "", optional: bool = False, **axes: Any) -> Any:
    """The same tensors, sharded along the axis given for `data` and the axis given for `tensor`.

    An axis of None replicates them. Of a tuple of axes, the first that divides is taken. If none
    does, the error mentions `name`. With `optional` it is only a warning.
    """
    unknown = set(axes) - set(SHARDING_AXES)
    primitives.check(not unknown, f"split: takes data and tensor, not {', '.join(unknown)}")

    def mark(x: Node) -> Node:
        for mesh_axis, given in axes.items():
            hint = ShardingHint(mesh_axis, _negative_axes(given, x), name or "a tensor", optional)
            x = primitives.call((MARK, hint, hint._replace(optional=True)), x, [x])
        return x

    return _mark_leaves(mark, tree)


def stage(tree: Any, number: int, /) -> Any:
    """The same tensors, sent from the previous pipeline stage to the stage of that number."""
    is_valid = isinstance(number, int) and number > 0
    primitives.check(is_valid, f"stage: the number must be 1 or more, not {number!r}")
    return _mark_leaves(lambda x: mark_boundary(x, number - 1, number), tree)


def mark_boundary(x: Node, source: int, target: int) -> Node:
    forward, backward = StageBoundary(source, target), StageBoundary(target, source)
    return primitives.call((MARK, forward, backward), x, [x])


def mark_of(node: Node) -> Any:
    """The node's `ShardingHint` or `StageBoundary`, or None if it is not a mark."""
    return node.attr[1] if node.op == "call" and node.attr[0] == MARK else None


def _negative_axes(given: Any, x: Node) -> tuple[int, ...] | None:
    if given is None:
        return None
    axes, ndim = given if isinstance(given, tuple) else (given,), len(x.shape)
    is_valid = bool(axes) and all(isinstance(axis, int) and -ndim <= axis < ndim for axis in axes)
    primitives.check(is_valid, f"split: a tensor of the shape {x.shape} has no axis {given!r}")
    return tuple(axis % ndim - ndim for axis in axes)


def _mark_leaves(mark: Callable[[Node], Node], tree: Any) -> Any:
    leaves, structure = trees.flatten(tree)
    results = [lm.Tensor(lm.asarray(leaf).node) for leaf in leaves]
    for x in results:
        x.node = mark(x.node)  # Outside a trace, `Tensor(...)` would evaluate it and lose the mark.
    return trees.unflatten(structure, results)
