"""How a fused kernel reads a node, and how that carries over to the node's operands."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from lumora.compiler.fusion.index_maps import (
    Position,
    operand_positions,
    reduced_axes,
    selected_position,
)
from lumora.compiler.ir.expr import Axis
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Var
from lumora.graph.node import VIEWS, Node


class Use(NamedTuple):
    """The kernel that computes `root` reads a node at the position `at`."""

    root: Node
    at: Position
    loop_axes: frozenset[Var]  # The axes that the reader loops over there.
    depth: int = 0  # The operations between the node and the root.
    is_padded: bool = False  # The position may be outside the node's bounds.
    is_compared: bool = False  # It leads to a comparison of two results of reductions.
    hints: frozenset[Hashable] = frozenset()  # Whatever the policy wants to know about the reader.

    @property
    def axes(self) -> set[Var]:
        """The axes that move the position."""
        return axes_in(self.at)

    def merged(self, other: Use) -> Use:
        """Two paths to the same position in the same kernel share one evaluation."""
        return self._replace(
            loop_axes=self.loop_axes | other.loop_axes,
            depth=max(self.depth, other.depth),
            is_padded=self.is_padded or other.is_padded,
            is_compared=self.is_compared or other.is_compared,
            hints=self.hints | other.hints,
        )


class Preference(NamedTuple):
    materialise: bool
    is_tunable: bool = False  # The opposite may be faster, so the search can flip it.
    stake: float = 0.0  # Roughly the share of the block's work that flipping it could save.
    needs_timing: bool = False  # The cost model alone may not choose the opposite.
    name: str = ""  # The decision's name, if several nodes have to be flipped together.


class FusionPolicy(Protocol):
    def preference(self, node: Node, uses: Sequence[Use]) -> Preference:
        """Asked only where both materialising `node` and fusing it are legal."""

    def hints(self, node: Node, use: Use, operand: Node, is_index: bool) -> frozenset[Hashable]:
        """The hints for the use of `operand` that follows from this `use` of `node`."""


def axes_in(at: Position) -> set[Var]:
    return {var for position in at for var in ix.free(position) if isinstance(var, Axis)}


def operand_uses(node: Node, use: Use, policy: FusionPolicy) -> Iterator[tuple[Node, Use]]:
    """What a kernel reads in order to compute `node` for that `use`."""
    indices: list[tuple[Node, Position]] = []

    def look_up(index_node: Node, at: Position, size: Index) -> Index:
        """A stand-in for a loaded index, which moves with the same axes and is as long."""
        indices.append((index_node, at))
        key = f"@{id(index_node)}{[*map(ix.key, at)]}"
        stand_in = Atom(key, 0, max(ix.high(size) - 1, 1), frozenset(axes_in(at)))
        stand_in.length += ix.length(at)
        return stand_in.index

    # Working out a position calls `look_up`, which fills `indices`. A scatter does not read its
    # first operand, so of its position only the indices matter.
    if node.op == "scatter":
        selected_position(node.inputs[0], node.inputs[2:], use.at, look_up)
        values = [(node.inputs[1], use.at)]
    else:
        values = operand_positions(node, use.at, look_up)

    inner = use
    if node.op not in VIEWS or node.op == "pad":
        inner = use._replace(depth=use.depth + 1, is_padded=use.is_padded or node.op == "pad")
    if node.op == "reduce":
        inner = inner._replace(loop_axes=frozenset({*use.axes, *reduced_axes(node, use.at)}))
    for is_index, operands in ((False, values), (True, indices)):
        for operand, at in operands:
            yield operand, inner._replace(at=at, hints=policy.hints(node, use, operand, is_index))
