"""The fusion policy: whether a node is better materialised, or recomputed by each reader.

It prices both, in operations: the work that fusing repeats, against a round trip through memory.
The device's cost model converts memory traffic into operations. `fusion/boundaries.py` asks only
where both answers are legal. Where much is at stake, `search/graph_choices.py` then prices the
kernels themselves.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from math import ceil, inf

from lumora.compiler.constants.analysis import is_widening
from lumora.compiler.fusion.index_maps import is_reduced
from lumora.compiler.fusion.uses import Preference, Use, axes_in
from lumora.compiler.ir.expr import Axis, volume
from lumora.compiler.policy.estimates import Estimate, estimate
from lumora.compiler.tuning import Tuning
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import NonlinearAtom
from lumora.graph.node import ARGUMENTS, VIEWS, Node

FUSE, MATERIALISE = Preference(materialise=False), Preference(materialise=True)
# Prices are rough. If two are within this factor, the costlier option may be the faster one.
PRICE_UNCERTAINTY = 8


class Hint(Enum):
    """What is known about the reader of a value."""

    EPILOGUE = auto()  # It continues the epilogue of the same reduction.
    NESTED = auto()  # It is inside a reduction that is itself inside one.
    SCALAR = auto()  # It takes one element at a time: as an index, or to scatter in order.
    PRODUCT_OPERAND = auto()  # It is within an operand that many tiles of a product compute.
    DOT_OPERAND = auto()  # It multiplies integers by a weight, as a dot instruction can.


class DefaultFusionPolicy:
    """With `save_memory`, tunable decisions that need no reduction are rematerialised."""

    def __init__(self, nodes: list[Node], tuning: Tuning, save_memory: bool) -> None:
        self.estimates, self.tuning, self.save_memory = estimate(nodes, tuning), tuning, save_memory
        self.total = max(sum(self._unavoidable_price(node) for node in nodes), 1)

    def preference(self, node: Node, uses: Sequence[Use]) -> Preference:
        value = self.estimates[node]
        preferred = self._for_layout(node, value, uses) or self._by_price(node, value, uses)
        if self.save_memory and preferred.is_tunable and not value.reduction_length:
            return preferred._replace(materialise=False)
        return preferred

    def _for_layout(self, node: Node, value: Estimate, uses: Sequence[Use]) -> Preference | None:
        """The preference, if the value's layout in memory decides it, and else None."""
        # Dot instructions read narrow integers from memory, side by side.
        feeds_dot = node.dtype.itemsize <= 2 and any(Hint.DOT_OPERAND in x.hints for x in uses)
        source = node.inputs[0] if node.op == "reshape" else node
        is_in_memory = source.op in ("broadcast", "slice", *ARGUMENTS)
        if feeds_dot and not value.is_small_reduction and not is_in_memory:
            return Preference(materialise=source is node or source.op in VIEWS)
        # Overlapping windows would each pad their elements again, unless a tile stores its halo.
        is_windowed = value.source_size and any(volume(x.axes) >= 2 * value.size for x in uses)
        if is_windowed and node.op == "pad" and not self.tuning.stores_halos:
            return self._tunable(True, stake=value.size * self.tuning.operations_per_element)
        # A product skips the blocks that a mask rules out, but only if it sees the mask.
        is_masked = value.source_size and any(self.estimates[x].is_mask for x in node.inputs)
        is_plain = len(value.steps) <= 2 and not value.reduction_length
        if is_masked and is_plain and all(map(self._is_product_operand, uses)):
            return FUSE
        # Views and widening are free. But if a gather is stored, or a product with several readers,
        # then it is best stored in the order that it is read in.
        transposes = node.op == "permute" and node.attr[-1] != len(node.attr) - 1
        may_be_stored = transposes and (
            node.inputs[0].op == "gather" or (value.reduction_length and len(uses) > 1)
        )
        if node.op in VIEWS and not may_be_stored:
            return FUSE
        if is_widening(node):
            return FUSE
        return None

    def _by_price(self, node: Node, value: Estimate, uses: Sequence[Use]) -> Preference:
        tuning = self.tuning
        if value.is_small_reduction and all(map(self._every_tile_repeats, uses)):
            return FUSE  # On a GPU, the norm of one token before a product.
        if value.reduction_length and not all(self._can_nest(value, use) for use in uses):
            return MATERIALISE
        if value.reduction_length and not all(self._fits_tile(value, use) for use in uses):
            # A linear layer that feeds a wide one. Only unusually wide tiles would not repeat it.
            name = f"nest {value.reduction_size} sums of {value.reduction_length}"
            kept = self._tunable(True, self._price_stored(value, uses))
            return kept._replace(is_tunable=len(uses) == 1, needs_timing=True, name=name)
        if node.dtype.kind == "u" and len(uses) <= 2 and not value.reduction_length:
            return FUSE  # A hash's two halves feed each other, so storing one round stores all.

        # A value expands if it is much larger than its operands, as attention's scores are.
        expands = value.size >= tuning.expansion_ratio * value.source_size
        is_epilogue = value.reduction_size == value.size
        if self._copies(uses, expands and not is_epilogue) > 1 and (value.steps or value.leaves):
            return MATERIALISE
        fused, stored = self._price_fused(value, uses, expands), self._price_stored(value, uses)
        if expands and value.size >= tuning.min_expanded_elements and fused < inf:
            is_tunable = fused > 0 and value.size <= tuning.max_expanded_elements
            return Preference(False, is_tunable, fused / self.total, needs_timing=True)
        if fused <= 0 and is_epilogue and self._constrains_reader(uses):
            return self._tunable(False, stake=value.size * value.reduction_operations)
        if stored / PRICE_UNCERTAINTY <= fused <= stored * PRICE_UNCERTAINTY:
            return self._tunable(stored <= fused, stake=min(stored, fused))
        return Preference(materialise=stored <= fused)

    def _tunable(self, materialise: bool, stake: float) -> Preference:
        return Preference(materialise, is_tunable=True, stake=stake / self.total)

    def _copies(self, uses: Sequence[Use], expands: bool) -> float:
        """The copies of a fused value's code, as a share of the most that are allowed."""
        if not expands:
            return len(uses) / self.tuning.max_uses
        in_one_kernel = max(Counter(use.root for use in uses).values(), default=0)
        return in_one_kernel / self.tuning.max_uses_when_expanding

    def _unavoidable_price(self, node: Node) -> float:
        value = self.estimates[node]
        if node.op in ARGUMENTS:
            return value.size * self.tuning.operations_per_element
        if node.op == "reduce":
            return value.size * value.reduction_length
        # A product of two broadcasts has been counted by its sum.
        is_counted = all(x.op in VIEWS for x in node.inputs)
        return 0 if node.op in VIEWS or is_counted else value.size

    def _price_stored(self, value: Estimate, uses: Sequence[Use]) -> float:
        """A kernel of its own, one write, and a read by each other kernel."""
        read = min(_kernels(uses) * value.size, sum(volume(use.axes) for use in uses))
        traffic = (value.size + read) * self.tuning.operations_per_element
        return traffic + self.tuning.operations_per_wait

    def _price_fused(self, value: Estimate, uses: Sequence[Use], expands: bool) -> float:
        """What the readers would compute and read, beyond doing so once."""
        trip, other_kernels = self.tuning.operations_per_element, _kernels(uses) - 1
        # Tiles span what shares an expanding value. Narrow weights are widened where they are used.
        is_shared = not (expands or value.is_from_weights)
        tiles = [self._tiles_repeating(use) if is_shared else 1 for use in uses]
        repeats = sum(volume(x.axes) * n for x, n in zip(uses, tiles, strict=True)) - value.size
        operands = sum(min(self.estimates[x].source_size, value.size) for x in value.leaves)
        price: float = repeats * value.operations
        if value.reduction_length and len(uses) > 1 and any(use.is_compared for use in uses):
            return inf
        if value.reduction_size == value.size:  # Each use is a reduction of its own.
            price += (len(uses) - 1) * value.source_size * trip
            return price + repeats * value.reduction_operations
        price += min(other_kernels, max(repeats, 0) / max(value.size, 1)) * operands * trip
        # A row's statistic is computed once in each kernel, or else stored after a pass of its own.
        again = other_kernels * value.reduction_size * value.reduction_operations
        stored = (value.size + (2 + other_kernels) * value.reduction_size) * trip
        return price + min(again, stored)

    def _tiles_repeating(self, use: Use) -> int:
        """An operand of a product is computed by each tile along the axes that share it."""
        is_operand = any(map(is_reduced, use.axes)) and not use.is_padded
        return ceil(_sharing_outputs(use) / self.tuning.tile_side) if is_operand else 1

    def _constrains_reader(self, uses: Sequence[Use]) -> bool:
        """Whether this is the end of an epilogue, and its reader's tiles must fit around it."""
        return any(
            Hint.EPILOGUE not in use.hints and any(map(is_reduced, use.axes)) for use in uses
        )

    def _fits_tile(self, value: Estimate, use: Use) -> bool:
        """Whether a tile of the usual size covers all readers of each of a reduction's results."""
        if any(map(is_reduced, use.axes)):
            return volume(use.loop_axes - use.axes) <= self.tuning.tile_points
        row = min(value.reduction_length, self.tuning.row_points)
        return _sharing_outputs(use) <= max(self.tuning.tile_points, row)

    def _can_nest(self, value: Estimate, use: Use) -> bool:
        """Whether any tile of the reader could compute a reduction's results once each."""
        tuning, atoms = self.tuning, (atom for i in use.at for atom in ix.atoms(i))
        divided = [x for x in atoms if isinstance(x, NonlinearAtom) and axes_in((x.index,))]
        # An epilogue may split an axis. Inner results that expand would then seem to be reread.
        may_split = value.inner_reduction_size < tuning.expansion_ratio * value.size
        may_split &= not any(map(is_reduced, use.axes))
        is_regrouped = not all(may_split and _splits_an_axis(x) for x in divided)
        is_reread = volume(use.axes) > value.size
        if is_regrouped or is_reread or use.is_padded or Hint.SCALAR in use.hints:
            return False
        if not any(map(is_reduced, use.axes)):
            return True
        if value.has_windows and tuning.stores_halos:
            return False  # The cost model decides: see `fusion/producers.py`.
        # Reductions nest two deep. Of three, the smaller intermediate result is materialised.
        has_larger_inside = value.inner_reduction_size > tuning.row_ratio * value.size
        return not (Hint.NESTED in use.hints or has_larger_inside or use.is_compared)

    def _is_product_operand(self, use: Use) -> bool:
        is_shared = _sharing_outputs(use) > self.tuning.tile_points // 2
        return is_shared and any(map(is_reduced, use.axes)) and not use.is_padded

    def _every_tile_repeats(self, use: Use) -> bool:
        is_operand = Hint.PRODUCT_OPERAND in use.hints or self._is_product_operand(use)
        return is_operand and Hint.SCALAR not in use.hints and not use.is_padded

    def hints(self, node: Node, use: Use, operand: Node, is_index: bool) -> frozenset[Hashable]:
        estimates, given = self.estimates, use.hints
        is_nested = any(map(is_reduced, use.axes)) if node.op == "reduce" else Hint.NESTED in given
        # A scatter to computed positions may repeat one, so it has to run in order.
        in_order = node.op == "scatter" and any(
            estimates[x].source_size > 1 for x in node.inputs[2:]
        )
        keeps_dot = Hint.DOT_OPERAND in given and node.op in (*VIEWS, "cast")
        feeds_dot = keeps_dot or self._is_dot_product(node, use)
        holds = {
            Hint.EPILOGUE: estimates[node].reduction_length > 0
            and node.op != "reduce"
            and (node.op not in VIEWS or Hint.EPILOGUE in given),
            Hint.NESTED: is_nested,
            Hint.SCALAR: is_index or in_order or Hint.SCALAR in given,
            Hint.PRODUCT_OPERAND: estimates[node].is_small_reduction
            and self._every_tile_repeats(use),
            Hint.DOT_OPERAND: feeds_dot and not estimates[operand].is_from_weights,
        }
        return frozenset(hint for hint in holds if holds[hint])

    def _is_dot_product(self, node: Node, use: Use) -> bool:
        if node.op != "mul" or node.dtype != dtypes.int32:
            return False
        weights = sum(self.estimates[factor].is_from_weights for factor in node.inputs)
        return weights == 1 and volume(use.loop_axes) > self.tuning.tile_points


def _splits_an_axis(atom: NonlinearAtom) -> bool:
    """Whether it divides an axis evenly, so that its region gets two plain axes instead."""
    terms, start = ix.parts(atom.left)
    if start or len(terms) != 1 or atom.op not in ("//", "%") or not isinstance(atom.right, int):
        return False
    ((axis, step),) = terms
    return isinstance(axis, Axis) and step == 1 and axis.extent % atom.right == 0


def _kernels(uses: Sequence[Use]) -> int:
    return len({use.root for use in uses})


def _sharing_outputs(use: Use) -> int:
    """How many of the reader's outputs need each element."""
    return volume(axis for axis in use.loop_axes - use.axes if not is_reduced(axis))
