"""The fusion policy: whether a node is better materialised, or recomputed by each reader.

Everything is fused unless that would repeat expensive work. `fusion/boundaries.py` asks, and only
where both answers are legal. The numbers are in `compiler/tuning.py`.
"""

from collections.abc import Hashable, Sequence
from enum import Enum, auto

from lumora.compiler.fusion.index_maps import is_reduced
from lumora.compiler.fusion.uses import Preference, Use, axes_in
from lumora.compiler.ir.expr import volume
from lumora.compiler.policy.estimates import Estimate, estimate
from lumora.compiler.tuning import Tuning
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import NonlinearAtom
from lumora.graph.node import ARGUMENTS, VIEWS, Node

FUSE, MATERIALISE = Preference(materialise=False), Preference(materialise=True)


class Hint(Enum):
    """What is known about the reader of a value."""

    NESTED = auto()  # It is inside a reduction that is itself inside one.
    SCALAR = auto()  # It takes one element at a time: as an index, or to scatter in order.
    PRODUCT_OPERAND = auto()  # It is within an operand that many tiles of a product compute.
    DOT_OPERAND = auto()  # It multiplies integers by a weight, as a dot instruction can.


class DefaultFusionPolicy:
    """With `save_memory`, tunable decisions that need no reduction are rematerialised."""

    def __init__(self, nodes: list[Node], tuning: Tuning, save_memory: bool) -> None:
        self.estimates, self.tuning, self.save_memory = estimate(nodes, tuning), tuning, save_memory

    def preference(self, node: Node, uses: Sequence[Use]) -> Preference:
        value = self.estimates[node]
        preferred = self._for_layout(node, value, uses) or self._for_work(node, value, uses)
        if self.save_memory and preferred.is_tunable and not value.reduction_length:
            return preferred._replace(materialise=False)
        return preferred

    def _for_layout(self, node: Node, value: Estimate, uses: Sequence[Use]) -> Preference | None:
        """The cases that are decided by how the value lies in memory, if this is one."""
        # Dot instructions read narrow integers from memory, side by side.
        feeds_dot = node.dtype.itemsize <= 2 and any(Hint.DOT_OPERAND in x.hints for x in uses)
        source = node.inputs[0] if node.op == "reshape" else node
        is_in_memory = source.op in ("broadcast", "slice", *ARGUMENTS)
        if feeds_dot and not value.is_small_reduction and not is_in_memory:
            return Preference(materialise=source is node or source.op in VIEWS)
        # Overlapping windows would each compute and pad their elements again.
        is_windowed = value.source_size and any(volume(x.axes) >= 2 * value.size for x in uses)
        if is_windowed and node.op == "pad" and self.tuning.stores_halos:
            return FUSE
        if is_windowed and (node.op == "pad" or (node.op not in VIEWS and value.operations > 1)):
            return Preference(materialise=True, is_tunable=self._is_searchable(value))
        # Views and widening are free, but a product with several transposed readers may be
        # written transposed.
        transposes = node.op == "permute" and node.attr[-1] != len(node.attr) - 1
        if node.op in VIEWS and not (transposes and value.reduction_length and len(uses) > 1):
            return FUSE
        if node.op == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize:
            return FUSE
        return None

    def _for_work(self, node: Node, value: Estimate, uses: Sequence[Use]) -> Preference:
        """The cases that are decided by how much work fusing would repeat."""
        tuning = self.tuning
        is_cheap = value.operations <= tuning.cheap_operations
        if is_cheap and not value.source_size:
            return FUSE  # A causal mask, which is made from positions alone.
        if value.is_small_reduction and all(map(self._every_tile_repeats, uses)):
            return FUSE  # On a GPU, the norm of one token before a product.
        if value.reduction_length and not all(self._fits_tile(value, use) for use in uses):
            return MATERIALISE  # A linear layer that feeds another: each tile would repeat it.

        # A value expands if it is much larger than its operands, as attention's scores are.
        is_worth_caching = not is_cheap and len(uses) > 1 and value.size <= tuning.cached_elements
        expands = value.size >= tuning.expansion_ratio * value.source_size and not is_worth_caching
        # A row times its own statistic, as in a norm, is as cheap as pointwise work in one kernel:
        # the statistic is computed once, however often the row is read.
        is_row = value.size >= tuning.row_ratio * value.feeding_reduction_size
        is_normalised_row = is_row and is_cheap and not expands and len({x.root for x in uses}) == 1
        if not value.reduction_length or is_normalised_row:
            return self._for_pointwise(node, value, uses, expands)
        return self._for_reduction(value, uses, expands)

    def _for_pointwise(
        self, node: Node, value: Estimate, uses: Sequence[Use], expands: bool
    ) -> Preference:
        tuning, is_searchable = self.tuning, self._is_searchable(value)
        is_cheap = value.operations <= tuning.cheap_operations
        if expands:  # Attention's probabilities, which the backward pass recomputes.
            return FUSE if is_cheap or len(uses) <= tuning.max_uses_when_expanding else MATERIALISE
        # An activation before a product, which many tiles would each compute. Weights stay narrow.
        is_operand = any(map(self._is_product_operand, uses))
        if is_operand and value.operations > 1 and not value.is_from_weights:
            return Preference(materialise=True, is_tunable=is_searchable)
        # The two halves of a hash need each other, so materialising one round would take them all.
        free_uses = 2 if node.dtype.kind == "u" else 1
        if len(uses) <= (tuning.max_uses if is_cheap else free_uses):
            repeats_work = len(uses) > 1 and value.operations >= tuning.transcendental_operations
            return Preference(materialise=False, is_tunable=is_searchable and repeats_work)
        is_tunable = is_searchable and len(uses) <= tuning.max_uses
        return Preference(materialise=True, is_tunable=is_tunable)

    def _for_reduction(self, value: Estimate, uses: Sequence[Use], expands: bool) -> Preference:
        tuning, reads = self.tuning, [volume(use.axes) for use in uses]
        # One reader repeats nothing. Nor do two that take a half each, as a GLU's do, and a second
        # that takes only a few elements repeats little.
        take_halves = sum(reads) <= value.size <= 2 * min(reads, default=0)
        one_takes_few = sum(reads) <= (1 + tuning.repeated_share) * max(reads, default=0)
        if len(uses) <= 2 and (take_halves or one_takes_few):
            return FUSE
        if len(uses) > tuning.max_uses or any(use.is_compared for use in uses):
            return MATERIALISE
        # Attention's scores at a long length are recomputed by each reader. Other products are not.
        is_large = value.size >= tuning.cached_elements
        is_middling = value.source_size <= value.size <= tuning.uncacheable_elements
        is_tunable = (is_middling and self._is_searchable(value)) or (is_large and not expands)
        return Preference(materialise=not (expands and is_large), is_tunable=is_tunable)

    def _is_searchable(self, value: Estimate) -> bool:
        return value.size >= self.tuning.searchable_elements

    def _fits_tile(self, value: Estimate, use: Use) -> bool:
        """Whether a tile of the reader can compute a reduction's results without repeating them."""
        tuning, atoms = self.tuning, (atom for i in use.at for atom in ix.atoms(i))
        is_regrouped = any(
            isinstance(atom, NonlinearAtom) and axes_in((atom.index,)) for atom in atoms
        )
        is_reread = volume(use.axes) > value.size
        if is_regrouped or is_reread or use.is_padded or Hint.SCALAR in use.hints:
            return False
        if not any(map(is_reduced, use.axes)):
            row = min(value.reduction_length, tuning.row_points)
            return _sharing_outputs(use) <= max(tuning.tile_points, row)
        if value.has_windows and tuning.stores_halos:
            return False  # The cost model decides: see `fusion/producers.py`.
        # Reductions nest two deep. Of three, the smaller intermediate result is materialised.
        has_larger_inside = value.inner_reduction_size > tuning.row_ratio * value.size
        if Hint.NESTED in use.hints or has_larger_inside or use.is_compared:
            return False
        return volume(use.loop_axes - use.axes) <= tuning.tile_points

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


def _sharing_outputs(use: Use) -> int:
    """How many of the reader's outputs need each element."""
    return volume(axis for axis in use.loop_axes - use.axes if not is_reduced(axis))
