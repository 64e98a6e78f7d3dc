"""Moves a scale from the result of a sum of products into its weight.

    sum(x * w) * scale  =  sum(x * (w * scale))     if `scale` is constant along the summed axes

On the way it passes through views, gathers and concatenations.
"""

from math import sqrt

import numpy as np

from lumora.compiler.constants import shapes
from lumora.compiler.constants.analysis import (
    SMALL_ELEMENTS,
    Constants,
    Trait,
    is_sum_of_products,
    literal_value,
)
from lumora.compiler.constants.derived import DerivedWeight
from lumora.compiler.constants.recipes import Recipes, spread
from lumora.graph import dtypes, primitives
from lumora.graph.dtypes import Array
from lumora.graph.node import Node, make

# The nodes whose elements are those of their operands, or zeros.
_MOVES = ("reshape", "permute", "slice", "pad", "gather", "select")


def comes_from_products(node: Node) -> bool:
    """Whether each element of `node` is a sum of products, or a literal."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if node in seen or is_sum_of_products(node) or literal_value(node) is not None:
            continue
        if node.op not in _MOVES:
            return False
        seen.add(node)
        pending += _data_operands(node)
    return True


class WeightScaler:
    def __init__(self, constants: Constants, recipes: Recipes) -> None:
        self._constants, self._recipes = constants, recipes
        self._scales: dict[Node, Array] = {}  # For the constants that are to be scaled.

    def scale(self, views: list[Node], source: Node, scale: Array) -> bool:
        """Arranges for `source`, as seen through `views`, to be scaled at no cost, if it can be."""
        for view in reversed(views):
            if (moved := _before(view, scale)) is None:
                return False
            scale = moved
        pending, scales = [(source, scale)], {}
        while pending:
            node, scale = pending.pop()
            if literal_value(node) == 0:
                continue
            if self._constants.readers[node] > 1:
                return False
            if is_sum_of_products(node):
                if (found := self._weight_to_scale(node, scale)) is None:
                    return False
                scales[found[0]] = found[1]
            elif node.op in _MOVES and (moved := _before(node, scale)) is not None:
                pending += [(x, moved) for x in _data_operands(node)]
            else:
                return False
        if not all(self._stays_in_range(*pair) for pair in scales.items()):
            return False
        self._scales.update(scales)
        return True

    def rewritten(self, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        """A new weight, for a constant that is to be scaled."""
        if (scale := self._scales.get(node)) is None:
            return None
        unscaled, shape = self._recipes.recipe(node), self._constants.found[node].shape
        assert unscaled
        factors = primitives.cast(unscaled, dtypes.float64), primitives.weight(scale.copy())
        product = primitives.elementwise("mul", *(primitives.broadcast(x, shape) for x in factors))
        stored_shape = tuple(size for size in shape if size != 1)
        recipe = primitives.reshape(primitives.cast(product, node.dtype), stored_shape)
        weight = make("weight", (), node.dtype, stored_shape, DerivedWeight(recipe), node.line)
        return spread(weight, shape, node)

    def _weight_to_scale(self, total: Node, scale: Array) -> tuple[Node, Array] | None:
        """The constant under a factor of `total` that can take the scale, and the scale for it."""
        constants, (terms,) = self._constants, total.inputs
        weights = [x for x in terms.inputs if x in constants.found]
        if len(weights) != 1 or constants.readers[terms] > 1 or constants.readers[weights[0]] > 1:
            return None
        node, scale = weights[0], np.expand_dims(scale, total.attr[1])
        constant = constants.found[node]
        if np.broadcast_shapes(scale.shape, constant.shape) != constant.shape:
            return None
        # If the weight is narrow, or has another reader, a copy would give calls more to read.
        is_covered = constant.size * node.dtype.itemsize <= round(constant.source_bytes)
        if not is_covered or constant.traits & Trait.MASK:
            return None
        # The new weight keeps the old one's order of axes, and is read through the same views.
        while self._is_plain_view(node) and (moved := _before(node, scale)) is not None:
            node, scale = node.inputs[0], moved
        return node, scale

    def _is_plain_view(self, node: Node) -> bool:
        if node.op not in ("broadcast", "reshape", "permute"):
            return False
        source, found = node.inputs[0], self._constants.found
        if self._constants.readers[source] > 1 or found[source].size != found[node].size:
            return False
        return node.op != "reshape" or not shapes.merges_axes(source.shape, node.shape)

    def _stays_in_range(self, weight: Node, scale: Array) -> bool:
        """Whether the new weight uses only the middle half of its type's exponents.

        Its products with inputs from that same range then neither overflow nor vanish.
        """
        if (recipe := self._recipes.recipe(weight)) is None:
            return False
        limits = np.finfo(weight.dtype)
        with np.errstate(all="ignore"):
            largest = np.abs(scale) * DerivedWeight(recipe).largest_magnitude()
        is_moderate = (largest >= sqrt(limits.tiny)) & (largest <= sqrt(limits.max))
        return bool((is_moderate | (scale == 0)).all())


def _data_operands(node: Node) -> tuple[Node, ...]:
    return node.inputs[1:] if node.op == "select" else node.inputs[:1]


def _before(node: Node, scale: Array) -> Array | None:
    """The scale for the operands of `node` that has the effect of `scale` on its result."""
    source = node.inputs[0]
    match node.op:
        case "select":
            return scale
        case "permute":
            return scale.transpose(np.argsort(node.attr))
        case "reshape":
            return shapes.reshape_compact(scale, node.shape, source.shape, SMALL_ELEMENTS)
        case "broadcast":
            return scale.reshape(scale.shape[scale.ndim - len(source.shape) :])
        case "gather":
            rank = len(node.inputs[1].shape)
            if set(scale.shape[:rank]) <= {1}:
                return scale.reshape((1,) * len(node.inputs[1:]) + scale.shape[rank:])
        case "slice":
            axes = zip(scale.shape, node.shape, source.shape, node.attr[1], strict=True)
            if all(n == 1 or (new == old and step == 1) for n, new, old, step in axes):
                return scale
        case "pad" if dtypes.from_bytes(node.attr[1], node.dtype) == 0:
            parts = zip(scale.shape, node.attr[0], source.shape, strict=True)
            bounds = [(0, 1) if n == 1 else (start, start + size) for n, start, size in parts]
            if shapes.static(sum(bounds, ())) is not None:
                return scale[tuple(slice(*pair) for pair in bounds)]
    return None
