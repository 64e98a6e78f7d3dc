"""Finding the matrix products in a graph, for formats that have an operation for them."""

from collections.abc import Sequence
from typing import NamedTuple

from lumora.graph import primitives
from lumora.graph.index import Shape
from lumora.graph.node import Node, make, walk


class Contraction(NamedTuple):
    """A sum of products. Axes are those of the broadcast product.

    `left` has the axes `batch`, `rows` and `depth` in that order, and `right` has `batch`, `depth`
    and `columns`. Their product has `batch`, `rows` and `columns`.
    """

    left: Node
    right: Node
    batch: list[int]
    rows: list[int]
    depth: list[int]
    columns: list[int]

    def finished(self, product: Node, node: Node) -> Node:
        """`product`, with its axes where `node` has them."""
        axes, whole = [*self.batch, *self.rows, *self.columns], node.inputs[0].shape
        ordered = primitives.permute(product, tuple(map(axes.index, sorted(axes))))
        shape = tuple(n if a in axes else 1 for a, n in enumerate(whole) if a not in node.attr[1])
        return primitives.broadcast(primitives.reshape(ordered, shape), node.shape)

    @property
    def shape(self) -> Shape:
        kept = len(self.batch) + len(self.rows)
        return (*self.left.shape[:kept], *self.right.shape[len(self.batch) + len(self.depth) :])


def contraction(node: Node) -> Contraction | None:
    if node.op != "reduce" or node.attr[0] != "sum" or node.inputs[0].op != "mul":
        return None
    (a, of_a), (b, of_b) = map(_varying, node.inputs[0].inputs)
    depth = [axis for axis in node.attr[1] if node.inputs[0].shape[axis] != 1]
    if not depth or not set(depth) <= {*of_a} & {*of_b}:
        return None
    batch = [axis for axis in of_a if axis in of_b and axis not in depth]
    rows, columns = [x for x in of_a if x not in of_b], [x for x in of_b if x not in of_a]
    left = primitives.permute(a, tuple(map(of_a.index, batch + rows + depth)))
    right = primitives.permute(b, tuple(map(of_b.index, batch + depth + columns)))
    return Contraction(left, right, batch, rows, depth, columns)


def _varying(x: Node) -> tuple[Node, list[int]]:
    """`x` without the axes along which it repeats, and the numbers of those that are left."""
    rank = len(x.shape)
    while x.op == "broadcast":
        x = x.inputs[0]
    axes = [axis for axis, size in enumerate(x.shape, rank - len(x.shape)) if size != 1]
    return primitives.reshape(x, tuple(size for size in x.shape if size != 1)), axes


def with_products(roots: Sequence[Node]) -> tuple[Node, ...]:
    """`roots`, with a `product` node for each contraction. Its `attr` counts each kind of axis."""
    new: dict[Node, Node] = {}
    for old in walk(roots):
        inputs = tuple(new[x] for x in old.inputs)
        new[old] = node = make(old.op, inputs, old.dtype, old.shape, old.attr, old.line)
        if found := contraction(node):
            counts = tuple(len(axes) for axes in found[2:])
            product = make("product", found[:2], node.dtype, found.shape, counts, node.line)
            new[old] = found.finished(product, node)
    return tuple(new[x] for x in roots)
