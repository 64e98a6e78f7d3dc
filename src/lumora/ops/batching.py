"""`vmap`: a function is traced for one example, and its graph is rewritten with a leading axis."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import Graph, Node, dtypes, make, primitives, rewrite, trees
from lumora.graph.index import Index
from lumora.graph.node import indices_of
from lumora.graph.primitives import check, placeholder
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import record_body, to_results
from lumora.ops.axes import as_axis, as_shape
from lumora.ops.promotion import tensor


def vmap(
    fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Index | None = None
) -> Callable[..., Any]:
    """`fn`, mapped over `in_axes` of its arguments, with its results stacked along `out_axes`.

    Each is an axis, `None` for what all examples share, or a tree of these that follows the
    arguments or results part of the way. Keyword arguments are mapped over their first axis.
    """
    check(callable(fn), f"vmap: needs a function, not a {type(fn).__name__}", DTypeError)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, nesting = trees.flatten((args, kwargs))
        axes = _spread("in_axes", in_axes, args) + _spread("in_axes", 0, kwargs)
        batches = {}  # For each placeholder of one example, the node of the whole batch.
        for number, axis in enumerate(axes):
            if axis is not None:
                node = tensor("vmap", leaves[number]).node
                node = _move_axis(node, as_axis("vmap's in_axes", axis, len(node.shape)), 0)
                example = placeholder(node.dtype, node.shape[1:])
                batches[example], leaves[number] = node, Tensor(example)
        size = _batch_size([node.shape[0] for node in batches.values()], axis_size)
        args, kwargs = trees.unflatten(nesting, leaves)
        graph, structure = record_body("vmap", lambda: fn(*args, **kwargs), ())
        new = rewrite(graph.outputs, functools.partial(_batch_node, size), batches)
        axes = _spread("out_axes", out_axes, trees.unflatten(structure, itertools.count()))
        outputs = zip(graph.outputs, axes, strict=True)
        return to_results(structure, [_output(x, new[x], axis, size) for x, axis in outputs])

    return mapped


def _spread(name: str, axes: Any, tree: Any) -> list[Any]:
    """The entry of `axes` that applies to each leaf of `tree`."""
    entries, parts = trees.children(axes), trees.children(tree)
    if axes is None or entries is None:
        return [axes] * len(trees.flatten(tree)[0])
    found = "an array" if parts is None else f"a {type(tree).__name__} of {list(parts)}"
    matches = parts is not None and parts.keys() == entries.keys()
    check(matches, f"vmap: the {name} {axes} do not match {found}")
    assert parts is not None
    return [axis for key, part in parts.items() for axis in _spread(name, entries[key], part)]


def _batch_size(sizes: list[Index], axis_size: Index | None) -> Index:
    sizes = sizes if axis_size is None else [*sizes, *as_shape("vmap", [axis_size])]
    check(len(sizes) > 0, "vmap: nothing is mapped: give an axis in in_axes, or an axis_size")
    check(len(set(sizes)) == 1, f"vmap: the mapped axes differ in size: {sizes}")
    return sizes[0]


def _output(old: Node, new: Node, axis: Any, size: Index) -> Node:
    """A result, with its batch axis where `out_axes` asks for it."""
    if axis is None:
        message = "vmap: a result differs between examples, but its axis is None"
        check(not _is_batched(old, new), message)
        return new
    new = _with_batch_axis(old, new, size)
    return _move_axis(new, 0, as_axis("vmap's out_axes", axis, len(new.shape)))


def _move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return primitives.permute(x, tuple(order))


def _is_batched(old: Node, new: Node) -> bool:
    """Whether the rewritten node has gained a leading axis. If not, all examples share it."""
    return len(new.shape) > len(old.shape)


def _with_batch_axis(old: Node, new: Node, size: Index) -> Node:
    """`new` with a leading axis. What the examples share gains it as a view, and is not copied."""
    if _is_batched(old, new):
        return new
    source = new.inputs[0] if new.op == "broadcast" else new
    return primitives.broadcast(source, (size, *new.shape))


# How the `attr` of a node changes when its operand gains a leading axis.
_SHIFT_ATTR: dict[str, Callable[[Any], Any]] = {
    "reduce": lambda attr: (attr[0], tuple(axis + 1 for axis in attr[1])),
    "permute": lambda order: (0, *(axis + 1 for axis in order)),
    "slice": lambda attr: ((0, *attr[0]), (1, *attr[1])),
    "pad": lambda attr: ((0, *attr[0]), attr[1]),
    "window": lambda attr: (attr[0] + 1, *attr[1:]),
}


def _batch_node(size: Index, node: Node, inputs: tuple[Node, ...]) -> Node | None:
    """The rewrite rule: `node` for a batch of `size`, or None if it is the same for all."""
    if node.op == "result":
        return _batch_result(node, inputs[0])
    if node.op == "scan":
        return _batch_scan(node, inputs, size)
    if not any(map(_is_batched, node.inputs, inputs)):
        return None
    operands = [_with_batch_axis(*pair, size) for pair in zip(node.inputs, inputs, strict=True)]
    if node.op == "broadcast":  # The new axes must come after the batch axis.
        shape = node.inputs[0].shape
        ones = (1,) * (len(node.shape) - len(shape))
        operands = [primitives.reshape(inputs[0], (size, *ones, *shape))]
    elif node.op == "gather" and not _is_batched(node.inputs[0], inputs[0]):
        operands[0] = inputs[0]  # All examples index the same table.
    elif node.op in ("gather", "scatter"):  # Each example indexes its own row of the table.
        shape = operands[-1].shape
        examples = primitives.reshape(primitives.arange(size), (size, *[1] * (len(shape) - 1)))
        operands.insert(-len(indices_of(node)), primitives.broadcast(examples, shape))
    attr = _SHIFT_ATTR[node.op](node.attr) if node.op in _SHIFT_ATTR else node.attr
    return make(node.op, tuple(operands), node.dtype, (size, *node.shape), attr, node.line)


def _batch_scan(node: Node, inputs: tuple[Node, ...], size: Index) -> Node:
    """One loop for all examples. The iterations stay the first axis of a sequence."""
    loop, body = node.attr, node.attr.body
    is_batched = list(map(_is_batched, node.inputs, inputs))
    # A carry that becomes batched in one iteration may make others batched in the next.
    while True:
        arguments = {
            x: placeholder(x.dtype, (size, *x.shape)) if batched else x
            for x, batched in zip(body.inputs, is_batched, strict=True)
        }
        new = rewrite(body.outputs, functools.partial(_batch_node, size), arguments)
        carries = body.outputs[: loop.carries]
        reached = [is_batched[i] or _is_batched(x, new[x]) for i, x in enumerate(carries)]
        if reached == is_batched[: loop.carries]:
            break
        is_batched[: loop.carries] = reached

    operands, outputs = list(inputs), [new[x] for x in body.outputs]
    for i in range(loop.carries + loop.sequences):
        if is_batched[i] and i < loop.carries:
            operands[i] = _with_batch_axis(node.inputs[i], inputs[i], size)
            outputs[i] = _with_batch_axis(body.outputs[i], outputs[i], size)
        elif is_batched[i]:
            operands[i] = _move_axis(inputs[i], 0, 1)
    loop = replace(loop, body=Graph(tuple(arguments.values()), tuple(outputs)))
    if loop.ends_early and is_batched[0]:
        # A new first carry keeps the loop going while any example does. The body leaves the
        # carries of the finished examples as they are.
        condition = placeholder(dtypes.bool_, ())
        body = Graph((condition, *arguments.values()), (_any(outputs[0]), *outputs))
        loop = replace(loop, body=body, carries=loop.carries + 1)
        operands.insert(0, _any(operands[0]))
    return make("scan", tuple(operands), node.dtype, (), loop, node.line)


def _batch_result(node: Node, scan: Node) -> Node:
    """The result of the batched `scan` that stands for `node`, with any batch axis first."""
    number = node.attr + scan.attr.carries - node.inputs[0].attr.carries
    result = primitives.scan_result(scan, number)
    is_stacked = number >= scan.attr.carries
    return _move_axis(result, 1, 0) if is_stacked and _is_batched(node, result) else result


def _any(flags: Node) -> Node:
    count = primitives.reduce("sum", primitives.cast(flags, dtypes.int64), [0])
    return primitives.elementwise("less", primitives.constant(0, dtypes.int64), count)
