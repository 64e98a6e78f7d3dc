"""Fusion boundaries: which nodes are materialised, and which are fused into their readers.

This file knows what is legal. Where both are, it asks the policy: see `policy/fusion.py`.
Readers are decided before what they read, so each node knows every way in which it is used.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lumora.compiler.fusion.index_maps import Position, output_axes
from lumora.compiler.fusion.scans import BasicBlock
from lumora.compiler.fusion.uses import FusionPolicy, Preference, Use, operand_uses
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.node import ARGUMENTS, VIEWS, Node

# Later passes recurse over an expression, so its depth is limited. Rewrite rules see no integers
# and nothing that is made from positions alone, so those can go deeper.
MAX_DEPTH = 48
MAX_DEPTH_WITHOUT_RULES = 4 * MAX_DEPTH
IN_MEMORY = (*ARGUMENTS, "scan", "result", "scatter")  # These are never a part of an expression.


class Boundaries(NamedTuple):
    materialised: set[Node]
    tunable: list[tuple[str, Preference]]  # The decisions that may be flipped, by name.


def place_boundaries(
    block: BasicBlock,
    policy: FusionPolicy,
    flipped: Collection[str],
    stored: Collection[Node] = (),
    nested: Collection[Node] = (),
) -> Boundaries:
    """Decides, from the results back, which of a block's nodes are materialised.

    `flipped` names the tunable decisions that go against the policy. The policy is not asked about
    the nodes that an algorithm wants `stored` or `nested`.
    """
    legality = _Legality(block.nodes)
    # A snapshot saves what a scatter overwrites, so it cannot be recomputed later.
    materialised, tunable = {*block.results, *block.snapshots, *block.checks}, []
    uses_of: dict[Node, dict[tuple[Node, Position], Use]] = defaultdict(dict)
    for node in reversed(block.nodes):
        uses = list(uses_of.pop(node, {}).values())
        if node.op in IN_MEMORY:
            materialised.add(node)
            # A scatter's base is in memory, but its values and indices may be fused into it.
            materialised.update(node.inputs[:1] if node.op == "scatter" else node.inputs)
        elif node in materialised or legality.must_fuse(node):
            pass
        elif node in stored or legality.must_materialise(node, uses):
            materialised.add(node)
        elif node not in nested:
            preferred = policy.preference(node, uses)
            name = (preferred.name or decision_name(node)) if preferred.is_tunable else ""
            if name:
                tunable.append((name, preferred))
            if preferred.materialise != (name in flipped):
                materialised.add(node)

        if node.op in ("scan", "result"):
            continue
        for use in [_own_kernel(node)] if node in materialised else uses:
            if legality.compares_reductions(node):
                use = use._replace(is_compared=True)
            for operand, new in operand_uses(node, use, policy):
                known = uses_of[operand].get((new.root, new.at))
                uses_of[operand][new.root, new.at] = known.merged(new) if known else new
    return Boundaries(materialised, tunable)


def decision_name(node: Node) -> str:
    """The layers that repeat a node share one decision. Tuning records hold this name."""
    return f"{node.op} {node.dtype.name}{list(node.shape)}"


def _own_kernel(node: Node) -> Use:
    axes = output_axes(node.inputs[1].shape if node.op == "scatter" else node.shape)
    return Use(node, tuple(axis.index for axis in axes), frozenset(axes))


class _Legality:
    """Where correctness, or a limit of a later pass, leaves no choice."""

    def __init__(self, nodes: list[Node]) -> None:
        readers = Counter(operand for node in nodes for operand in set(node.inputs))
        terms = (node.inputs[0] for node in nodes if node.op == "reduce")
        self.summed_products = {x for x in terms if x.op == "mul" and readers[x] == 1}
        self.from_data = {node for node in nodes if node.op in IN_MEMORY}
        self.from_reduction = {node for node in nodes if node.op == "reduce"}
        for node in nodes:
            for descendants in (self.from_data, self.from_reduction):
                if node.op not in IN_MEMORY and not descendants.isdisjoint(node.inputs):
                    descendants.add(node)

    def must_fuse(self, node: Node) -> bool:
        """Constants have no memory, and the terms of a matrix product would not fit in it."""
        return not node.inputs or node in self.summed_products

    def must_materialise(self, node: Node, uses: Sequence[Use]) -> bool:
        # Padding would make a gather look up, and then refuse, an index that is not the user's.
        if node.op == "gather" and any(use.is_padded for use in uses):
            return True
        # Two evaluations of a sum may round differently, and then no value equals its own maximum.
        rounds = node.op == "reduce" and node.attr[0] != "max" and node.dtype in dtypes.FLOATS
        if rounds and len(uses) > 1 and any(use.is_compared for use in uses):
            return True
        # A chain of reshapes or gathers doubles the length of its index at each step.
        longest_index = max((ix.length(use.at) for use in uses), default=0)
        if node.op in ("reshape", "gather") and longest_index > ix.MAX_INDEX_ATOMS:
            return True
        meets_rules = node in self.from_data and node.dtype not in dtypes.INTEGERS
        limit = MAX_DEPTH if meets_rules else MAX_DEPTH_WITHOUT_RULES
        return any(use.depth > limit for use in uses) and not _is_literal(node)

    def compares_reductions(self, node: Node) -> bool:
        return node.op == "less" and self.from_reduction.issuperset(node.inputs)


def _is_literal(node: Node) -> bool:
    """Whether it is only a view of a constant or a range."""
    while node.op in VIEWS:
        node = node.inputs[0]
    return node.op in ("const", "arange")
