"""Index maps: which element of each operand a node reads to make one element of its own."""

from collections.abc import Callable
from itertools import count

from lumora.compiler.constants.shapes import matching_runs
from lumora.compiler.ir.expr import Axis
from lumora.graph import index as ix
from lumora.graph.index import Index, Shape, Var
from lumora.graph.node import Node

Position = tuple[Index, ...]  # One element of an array: an index for each of its dimensions.
# Takes an integer node, a position in it and an axis's size. Gives that element as an index.
LookUp = Callable[[Node, Position, Index], Index]


def output_axes(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"a{i}", size) for i, size in enumerate(shape))


def reduced_axes(node: Node, at: Position) -> tuple[Axis, ...]:
    """They take the lowest names that `at` does not use, so sibling reductions share their axes."""
    taken = {var.name for position in at for var in ix.free(position) if isinstance(var, Axis)}
    names = (f"r{i}" for i in count() if f"r{i}" not in taken)
    _, dimensions = node.attr
    return tuple(Axis(next(names), node.inputs[0].shape[i]) for i in dimensions)


def is_reduced(axis: Var) -> bool:
    return axis.name.startswith("r")


def operand_positions(node: Node, at: Position, look_up: LookUp) -> list[tuple[Node, Position]]:
    """Each operand, with the position in it that the node's element `at` needs."""
    if not node.inputs:
        return []
    operand = node.inputs[0]
    match node.op:
        case "reshape":
            source = _before_reshape(at, node.shape, operand.shape)
        case "permute":
            source = tuple(at[node.attr.index(axis)] for axis in range(len(at)))
        case "broadcast":
            aligned = zip(at[len(at) - len(operand.shape) :], operand.shape, strict=True)
            source = tuple(0 if size == 1 else i for i, size in aligned)
        case "slice":
            source = tuple(start + i * step for i, start, step in zip(at, *node.attr, strict=True))
        case "pad":
            source = tuple(i - before for i, before in zip(at, node.attr[0], strict=True))
        case "window":
            axis, step, dilation = node.attr
            source = (*at[:axis], at[axis] * step + at[-1] * dilation, *at[axis + 1 : -1])
        case "reduce":
            kept, reduced = iter(at), (axis.index for axis in reduced_axes(node, at))
            dimensions = range(len(operand.shape))
            source = tuple(next(reduced if i in node.attr[1] else kept) for i in dimensions)
        case "gather":
            source = selected_position(operand, node.inputs[1:], at, look_up)
        case _:
            return [(x, at) for x in node.inputs]
    return [(operand, source)]


def selected_position(
    array: Node, indices: tuple[Node, ...], at: Position, look_up: LookUp
) -> Position:
    """The element of `array` that a gather reads, or a scatter writes, for the element `at`."""
    rank = len(indices[0].shape)
    leading = (look_up(x, at[:rank], size) for x, size in zip(indices, array.shape, strict=False))
    return (*leading, *at[rank:])


def _before_reshape(at: Position, new_shape: Shape, old_shape: Shape) -> Position:
    """Only the shortest runs of axes with equal products are flattened, to keep indices simple."""
    position: list[Index] = [0] * len(old_shape)
    if ix.count(new_shape) == 0:
        return tuple(position)
    for old_run, new_run in matching_runs(old_shape, new_shape):
        flat: Index = 0
        for axis in new_run:
            flat = flat * new_shape[axis] + at[axis]
        for axis in reversed(old_run[1:]):
            flat, position[axis] = ix.divide(flat, old_shape[axis])
        position[old_run[0]] = flat
    return tuple(position)
