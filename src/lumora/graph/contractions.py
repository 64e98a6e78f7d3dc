"""Recognises the matrix products in a graph, for targets that have an operation for them.

The graph writes a matrix product as a broadcast multiplication and a sum. ONNX and StableHLO
would materialise that multiplication, so their printers first replace the pattern.
"""

from collections.abc import Sequence

from lumora.graph import primitives, rewriting
from lumora.graph.node import Node, make


def recognise_matmuls(roots: Sequence[Node]) -> tuple[Node, ...]:
    """`roots`, with a `product` node for each sum of products.

    A `product` takes (batch, rows, depth) and (batch, depth, columns) to (batch, rows, columns).
    Each of these four stands for any number of axes, and its `attr` holds the four numbers.
    """
    new = rewriting.rewrite(roots, _as_product)
    return tuple(new[x] for x in roots)


def _as_product(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if node.op != "reduce" or node.attr[0] != "sum" or inputs[0].op != "mul":
        return None
    # All axes are numbered as in the broadcast multiplication.
    terms, summed = inputs[0], node.attr[1]
    (a, a_axes), (b, b_axes) = map(_without_repeats, terms.inputs)
    depth = [axis for axis in summed if terms.shape[axis] != 1]
    if not depth or not set(depth) <= {*a_axes} & {*b_axes}:
        return None
    batch = [axis for axis in a_axes if axis in b_axes and axis not in depth]
    rows = [axis for axis in a_axes if axis not in b_axes]
    columns = [axis for axis in b_axes if axis not in a_axes]

    left = primitives.permute(a, tuple(map(a_axes.index, batch + rows + depth)))
    right = primitives.permute(b, tuple(map(b_axes.index, batch + depth + columns)))
    kept = batch + rows + columns
    counts = (len(batch), len(rows), len(depth), len(columns))
    shape = tuple(terms.shape[axis] for axis in kept)
    product = make("product", (left, right), node.dtype, shape, counts, node.line)

    # Restore the order of the axes, and those along which both factors repeat.
    ordered = primitives.permute(product, tuple(map(kept.index, sorted(kept))))
    shape = tuple(n if a in kept else 1 for a, n in enumerate(terms.shape) if a not in summed)
    return primitives.broadcast(primitives.reshape(ordered, shape), node.shape)


def _without_repeats(x: Node) -> tuple[Node, list[int]]:
    """`x` without its broadcast axes and those of size 1, and the numbers of the remaining axes."""
    rank = len(x.shape)
    while x.op == "broadcast":
        x = x.inputs[0]
    axes = [axis for axis, size in enumerate(x.shape, rank - len(x.shape)) if size != 1]
    return primitives.reshape(x, tuple(size for size in x.shape if size != 1)), axes
