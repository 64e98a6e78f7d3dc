"""Copies a definition into the current trace for a step's tokens, calling the library's ops."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import lumora as lm
from lumora.graph import Node, make, primitives
from lumora.models.importing.definition import Definition, LibraryOp
from lumora.models.importing.token_axes import Axes, Request, TokenAxes

# Selections of tokens: all of those in a step, and those whose logits are wanted.
STEP, ROWS = "step", "rows"
Supply = Callable[[LibraryOp, list[lm.Tensor]], lm.Tensor]


class Replay:
    """`supply` computes a library operation from the operands that `TokenAxes.needs` names.

    For a step of a decoder, `length` is the definition's sequence length, `positions` has those of
    each selection, and `rows` says where `ROWS` are in `STEP`.
    """

    def __init__(
        self,
        definition: Definition,
        supply: Supply,
        length: Any = None,
        positions: Mapping[Hashable, lm.Tensor] | None = None,
        rows: slice = slice(None),
    ) -> None:
        self._definition, self._supply, self._rows = definition, supply, rows
        self._axes, self.positions = TokenAxes(definition, length), dict(positions or {})
        self._done: dict[Request, Node] = {}

    def bind(self, node: Node, value: lm.Tensor, selection: Hashable = STEP) -> None:
        """Sets an input of the model, or the result of an operation."""
        request = self._axes.select(node, selection)
        self._done[request] = self._fitted(value, *request)

    def value(self, node: Node, selection: Hashable = STEP) -> lm.Tensor:
        root = self._axes.select(node, selection)
        pending: list[tuple[Request, list[Request] | None]] = [(root, None)]
        while pending:
            request, needs = pending.pop()
            if needs is not None:
                self._done[request] = self._build(*request, [self._done[x] for x in needs])
            elif request not in self._done and not self._take_from_step(*request):
                needs = self._axes.needs(*request)
                pending += [(request, needs), *((x, None) for x in reversed(needs))]
        return lm.Tensor(self._done[root])

    def _take_from_step(self, node: Node, axes: Axes) -> bool:
        """If the node was already computed for the whole step, slices `ROWS` out of that."""
        wanted = [i for i, x in enumerate(axes) if x and x.selection == ROWS]
        if len(wanted) != 1 or node.shape[wanted[0]] != self._axes.length:
            return False
        whole = tuple(
            x._replace(selection=STEP) if x and i in wanted else x for i, x in enumerate(axes)
        )
        if (node, whole) not in self._done:
            return False
        index = (*[slice(None)] * wanted[0], self._rows)
        self._done[node, axes] = lm.Tensor(self._done[node, whole])[index].node
        return True

    def _shape(self, node: Node, axes: Axes) -> tuple[Any, ...]:
        return tuple(
            size // self._axes.length * self.positions[x.selection].shape[0] if x else size
            for size, x in zip(node.shape, axes, strict=True)
        )

    def _fitted(self, value: lm.Tensor, node: Node, axes: Axes) -> Node:
        return value.astype(node.dtype).reshape(self._shape(node, axes)).node

    def _build(self, node: Node, axes: Axes, inputs: list[Node]) -> Node:
        if (op := self._definition.op_of.get(node)) is not None:
            return self._fitted(self._supply(op, [*map(lm.Tensor, inputs)]), node, axes)
        if not any(axes):
            return node.with_inputs(inputs)
        shape = self._shape(node, axes)
        match node.op:
            case "arange":
                return (self._positions_along(axes, 0).astype(lm.int64) + node.attr).node
            case "reshape":
                return primitives.reshape(inputs[0], shape)
            case "broadcast":
                return primitives.broadcast(inputs[0], shape)
            case "slice":
                return self._slice(node, axes, inputs[0])
            case "gather" | "scatter":
                inputs = self._with_local_indices(node, inputs)
        return make(node.op, tuple(inputs), node.dtype, shape, node.attr, node.line)

    def _positions_along(self, axes: Axes, axis: int) -> lm.Tensor:
        token_axis = axes[axis]
        assert token_axis
        return self.positions[token_axis.selection]

    def _slice(self, node: Node, axes: Axes, x: Node) -> Node:
        """Where a sequence takes a table's first rows, a step takes those at its positions."""
        (starts, steps), shape, table = node.attr, list(self._shape(node, axes)), node.inputs[0]
        looked_up = [i for i, a in enumerate(axes) if a and isinstance(table.shape[i], int)]
        for i in looked_up:
            shape[i] = table.shape[i] - starts[i]
        result = lm.Tensor(primitives.slice_(x, starts, tuple(shape), steps))
        for i in looked_up:
            result = lm.take(result, self._positions_along(axes, i), axis=i)
        return result.node

    def _with_local_indices(self, node: Node, inputs: list[Node]) -> list[Node]:
        """Where each token indexes itself, counts from the step's start, not the sequence's."""
        first = primitives.first_index_position(node)
        for i, size in zip(range(first, len(inputs)), node.inputs[0].shape, strict=False):
            axis = self._axes.identity_axis(node.inputs[i])
            if axis is not None and size == self._axes.length:
                shape = inputs[i].shape
                places = lm.arange(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))
                inputs[i] = lm.broadcast_to(places.astype(inputs[i].dtype), shape).node
        return inputs
