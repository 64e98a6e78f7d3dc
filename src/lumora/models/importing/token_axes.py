"""Finds which tokens of an operation's inputs are needed to compute given tokens of its result.

A definition is traced for a whole sequence, and a step computes only its own tokens. That gives
the same values if nothing but attention mixes tokens, and the rules here prove it: any other
operation that would read another token's value is refused.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple, NoReturn

from lumora.graph import Node
from lumora.graph.primitives import first_index_position
from lumora.models.importing.definition import Definition, LibraryOp, NotImportableError

KEYS = "keys"  # The selection of every position so far, as attention's keys are.
_MIXES_TOKENS = "mixes the tokens of a sequence outside attention"
_BIAS_READS_TOKENS = "computes a bias of attention from earlier tokens"


class TokenAxis(NamedTuple):
    """An axis that runs over tokens, of which only those in `selection` are wanted.

    A reshape may have merged it with others. Then `inner` elements lie together for each token.
    """

    selection: Hashable
    inner: int = 1


Axes = tuple[TokenAxis | None, ...]  # One entry for each axis of a node.
Request = tuple[Node, Axes]


class TokenAxes:
    """The rules for one definition. `length` is the size of its sequence, if it has steps."""

    def __init__(self, definition: Definition, length: Any = None) -> None:
        self._definition, self.length = definition, length

    def select(self, node: Node, *selections: Hashable) -> Request:
        """`node`, with these selections for its token axes in turn. The last one is repeated."""
        found = [i for i, size in enumerate(node.shape) if self._has_length(size)]
        chosen = {axis: selections[min(i, len(selections) - 1)] for i, axis in enumerate(found)}
        return node, tuple(
            TokenAxis(chosen[i]) if i in chosen else None for i in range(len(node.shape))
        )

    def needs(self, node: Node, axes: Axes) -> list[Request]:
        """A request for each of the node's inputs, or for each operand of a library operation."""
        if (op := self._definition.op_of.get(node)) is not None:
            requests = self._of_library_op(op, axes)
        else:
            requests = list(zip(node.inputs, self._of_primitive(node, axes), strict=True))
        for x, wanted in requests:
            for size, axis in zip(x.shape, wanted, strict=True):
                is_whole = axis and self._has_length(size // self.length)
                if is_whole or bool(axis) != self._has_length(size):
                    _refuse(node, _MIXES_TOKENS)
        return requests

    def prove(self, requests: Sequence[Request]) -> None:
        """Raises unless all that these need can be computed a token at a time."""
        seen, pending = set[Request](), list(requests)
        while pending:
            if (request := pending.pop()) not in seen:
                seen.add(request)
                pending += self.needs(*request)

    def identity_axis(self, index: Node) -> int | None:
        """The axis along which `index` counts the tokens from 0, if that is all that it does."""
        if index.op == "arange":
            return 0 if index.shape == (self.length,) and index.attr == 0 else None
        if index.op not in ("cast", "broadcast", "permute", "reshape"):
            return None
        (x,) = index.inputs
        if (axis := self.identity_axis(x)) is None or index.op == "cast":
            return axis
        if index.op == "permute":
            return int(index.attr.index(axis))
        if index.op == "broadcast":
            return axis + len(index.shape) - len(x.shape)
        moved = self._reshaped(x.shape, index.shape, _only(axis, TokenAxis(None), len(x.shape)))
        return next((i for i, a in enumerate(moved) if a and index.shape[i] == self.length), None)

    def _has_length(self, x: Any) -> bool:
        if isinstance(x, tuple):
            return any(map(self._has_length, x))
        return self.length is not None and self.length.free <= getattr(x, "free", frozenset())

    def _of_library_op(self, op: LibraryOp, axes: Axes) -> list[Request]:
        if op.kind in ("attention", "cross_attention"):  # Keys and values come from the cache.
            if axes[1] is None or axes[1].selection == KEYS:
                _refuse(op.result, _BIAS_READS_TOKENS)
            wanted = (x for name, x in op.operands.items() if name not in ("k", "v"))
            return [self.select(x, axes[1].selection, KEYS) for x in wanted]
        if op.kind == "encoder_attention":
            return [(x, (None,) * len(x.shape)) for x in op.operands.values()]
        return [(x, axes[: len(x.shape)]) for x in op.operands.values()]

    def _of_primitive(self, node: Node, axes: Axes) -> list[Axes]:
        if self._has_length(node.attr):
            _refuse(node, "computes with the length of the sequence")
        if node.op == "input" and any(x and x.selection == KEYS for x in axes):
            _refuse(node, _BIAS_READS_TOKENS)
        if not node.inputs:
            if node.op == "arange" and axes[0] and node.shape != (self.length,):
                _refuse(node, "numbers the elements of all tokens together")
            return []
        x, rank = node.inputs[0], len(node.inputs[0].shape)
        match node.op:
            case "reshape":
                return [self._reshaped(node.shape, x.shape, axes)]
            case "permute":
                return [tuple(axes[node.attr.index(i)] for i in range(rank))]
            case "reduce":
                kept = iter(axes)
                return [tuple(None if i in node.attr[1] else next(kept) for i in range(rank))]
            case "slice" | "pad":
                return [self._sliced_or_padded(node, axes)]
            case "window":
                return [tuple(None if i == node.attr[0] else a for i, a in enumerate(axes[:-1]))]
            case "gather" | "scatter":
                return self._indexed(node, axes)
            case "scan" | "result":
                return [(None,) * len(y.shape) for y in node.inputs]
        return [_broadcast_from(y, axes) for y in node.inputs]

    def _sliced_or_padded(self, node: Node, axes: Axes) -> Axes:
        """A token axis must keep its size, unless a slice takes one row of a table per token."""
        if node.op == "slice":
            _, steps = node.attr
            if any(axis and step != 1 for axis, step in zip(axes, steps, strict=True)):
                _refuse(node, _MIXES_TOKENS)
        each = list(zip(axes, node.inputs[0].shape, node.shape, strict=True))
        for axis, old, new in each:
            is_table = node.op == "slice" and isinstance(old, int) and new == self.length
            if axis and old != new and not is_table:
                _refuse(node, _MIXES_TOKENS)
        return tuple(axis if old == new else None for axis, old, new in each)

    def _reshaped(self, shape: Sequence[Any], other: Sequence[Any], axes: Axes) -> Axes:
        """The axes of `other` at which a token has the same stride as at `axes` of `shape`."""
        found: list[TokenAxis | None] = [None] * len(other)
        for i, axis in enumerate(axes):
            if axis is None:
                continue
            stride = prod(shape[i + 1 :]) * axis.inner
            for j, size in enumerate(other):
                other_stride = prod(other[j + 1 :])
                if isinstance(stride, int) and not isinstance(other_stride, int):
                    continue
                inner = stride // other_stride
                is_exact = isinstance(inner, int) and inner * other_stride == stride
                if is_exact and self._has_length(size) and size // self.length % inner == 0:
                    found[j] = TokenAxis(axis.selection, inner)
        return tuple(found)

    def _indexed(self, node: Node, axes: Axes) -> list[Axes]:
        """An index may pick along a token axis only if each token picks itself."""
        indices = node.inputs[first_index_position(node) :]
        identities, rank = [*map(self.identity_axis, indices)], len(indices[0].shape)
        if node.op == "gather":
            pairs = zip(identities, node.inputs[0].shape, strict=False)
            leading = (axes[i] if i is not None and n == self.length else None for i, n in pairs)
            return [(*leading, *axes[rank:]), *[axes[:rank]] * len(indices)]
        by_index_axis = {i: a for i, a in zip(identities, axes, strict=False) if a}
        if None in by_index_axis:
            _refuse(node, _MIXES_TOKENS)
        own = tuple(by_index_axis.get(i) for i in range(rank))
        return [axes, (*own, *axes[len(indices) :]), *[own] * len(indices)]


def _broadcast_from(x: Node, axes: Axes) -> Axes:
    trailing = axes[len(axes) - len(x.shape) :]
    return tuple(None if size == 1 else a for size, a in zip(x.shape, trailing, strict=True))


def _only(position: int, axis: TokenAxis, rank: int) -> Axes:
    return tuple(axis if i == position else None for i in range(rank))


def _refuse(node: Node, problem: str) -> NoReturn:
    raise NotImportableError(f"it {problem} ({node.op} at {node.line})")
