"""Which element of each input a node reads to make one element of its own."""

from collections.abc import Callable
from itertools import count

from lumora.compiler.ir.expr import Axis
from lumora.graph import index as ix
from lumora.graph.index import Index, Shape
from lumora.graph.node import Node

# Turns an integer tensor's element into an index along an axis of some size.
Lookup = Callable[[Node, Shape, Index], Index]


def output_axes(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"a{i}", size) for i, size in enumerate(shape))


def reduced_axes(node: Node, at: Shape) -> tuple[Axis, ...]:
    """The lowest names that capture nothing: sibling reductions then share an axis."""
    taken = {var.name for position in at for var in ix.free(position) if isinstance(var, Axis)}
    names = (name for i in count() if (name := f"r{i}") not in taken)
    return tuple(Axis(next(names), node.inputs[0].shape[position]) for position in node.attr[1])


def reads(node: Node, at: Shape, lookup: Lookup) -> list[tuple[Node, Shape]]:
    if not node.inputs:
        return []
    x, attr = node.inputs[0], node.attr
    match node.op:
        case "reshape":
            return [(x, _reshape(at, node.shape, x.shape))]
        case "permute":
            return [(x, tuple(at[attr.index(axis)] for axis in range(len(at))))]
        case "broadcast":
            kept = zip(at[len(at) - len(x.shape) :], x.shape, strict=True)
            return [(x, tuple(0 if size == 1 else i for i, size in kept))]
        case "slice":
            return [(x, tuple(a + i * step for i, a, step in zip(at, *attr, strict=True)))]
        case "pad":
            return [(x, tuple(i - before for i, before in zip(at, attr[0], strict=True)))]
        case "window":
            axis, step, dilation = attr
            return [(x, (*at[:axis], at[axis] * step + at[-1] * dilation, *at[axis + 1 : -1]))]
        case "reduce":
            rest, axes = iter(at), iter(reduced_axes(node, at))
            positions = range(len(x.shape))
            return [(x, tuple(next(axes).index if i in attr[1] else next(rest) for i in positions))]
        case "gather":
            return [(x, selected(x, node.inputs[1:], at, lookup))]
    return [(x, at) for x in node.inputs]


def selected(x: Node, indices: tuple[Node, ...], at: Shape, lookup: Lookup) -> Shape:
    """The element of `x` that a gather reads, or a scatter writes, for the element `at`."""
    rank = len(indices[0].shape)
    leading = (lookup(i, at[:rank], size) for i, size in zip(indices, x.shape, strict=False))
    return (*leading, *at[rank:])


def _reshape(at: Shape, shape: Shape, source: Shape) -> Shape:
    """Regroup the smallest runs of axes with equal products, so that the others stay simple."""
    result: list[Index] = [0] * len(source)
    if ix.count(shape) == 0:
        return tuple(result)
    new = [(i, size) for i, size in zip(at, shape, strict=True) if size != 1]
    old = [axis for axis, size in enumerate(source) if size != 1]
    while new:
        taken, given = next(
            (n, m)
            for n in range(1, len(new) + 1)
            for m in range(1, len(old) + 1)
            if ix.count(size for _, size in new[:n]) == ix.count(source[axis] for axis in old[:m])
        )
        flat: Index = 0
        for i, size in new[:taken]:
            flat = flat * size + i
        for axis in reversed(old[1:given]):
            flat, result[axis] = ix.divide(flat, source[axis])
        result[old[0]] = flat
        new, old = new[taken:], old[given:]
    return tuple(result)
