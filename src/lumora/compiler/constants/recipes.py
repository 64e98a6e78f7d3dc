"""Restates a constant node without its repeats, as a recipe that the interpreter can evaluate."""

import numpy as np

from lumora.compiler.constants import shapes
from lumora.compiler.constants.analysis import SMALL_ELEMENTS, Constants, is_sum_of_products
from lumora.compiler.constants.derived import DerivedWeight
from lumora.graph import dtypes, primitives
from lumora.graph.dtypes import Array
from lumora.graph.index import Shape, concrete
from lumora.graph.interpreter import interpret
from lumora.graph.node import ELEMENTWISE, Node, Weight, indices_of, make, walk
from lumora.graph.rewriting import rewrite


class Recipes:
    def __init__(self, constants: Constants) -> None:
        self._found = constants.found
        self._recipes: dict[Node, Node] = {}
        self._values: dict[Node, Array] = {}  # Later recipes start from these.
        self._failing: set[Node] = set()

    def recipe(self, node: Node) -> Node | None:
        """A node that has `node`'s values in its compact shape, or None if they cannot be had.

        A bad index is left for the kernels to find, so that each call raises as it should.
        """
        if node not in self._recipes:
            # Only the recipes that it builds on are passed, which keeps the total time linear.
            known = self._recipes
            reused = {x: known[x] for x in walk([node], stop=known.__contains__) if x in known}
            known.update(rewrite([node], self._without_repeats, reused))
        is_possible = node not in self._failing and self._found[node].is_affordable
        return self._recipes[node] if is_possible else None

    def values(self, node: Node) -> Array | None:
        """The values of a small constant, in its compact shape."""
        if (recipe := self.recipe(node)) is None:
            return None
        self._values[recipe] = np.array(interpret([recipe], self._values, {})[0], order="C")
        return self._values[recipe]

    def stored(self, node: Node) -> Node | None:
        """A view of a new weight that equals `node`. A large one is not computed yet."""
        constant = self._found[node]
        shape = tuple(size for size in constant.shape if size != 1)
        if max(constant.size, constant.largest_weight) <= SMALL_ELEMENTS:
            values = self.values(node)
            weight = None if values is None else Weight(values.reshape(shape))
        else:
            recipe = self.recipe(node)
            weight = None if recipe is None else DerivedWeight(primitives.reshape(recipe, shape))
        if weight is None:
            return None
        return spread(
            make("weight", (), node.dtype, shape, weight, node.line), constant.shape, node
        )

    def _without_repeats(self, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        shape = self._found[node].shape
        if not self._failing.isdisjoint(node.inputs):
            self._failing.add(node)
        if node.op == "broadcast":
            return primitives.reshape(inputs[0], shape)
        if node.op == "permute":
            return primitives.permute(inputs[0], node.attr)
        if node.op == "reshape":
            found = shapes.reshaped(
                self._found[node.inputs[0]].shape, node.inputs[0].shape, node.shape
            )
            assert found
            return primitives.reshape(primitives.broadcast(inputs[0], found[0]), shape)
        if node.op in ELEMENTWISE:
            operands = tuple(primitives.broadcast(x, shape) for x in inputs)
            return make(node.op, operands, node.dtype, shape, node.attr, node.line)
        full = [
            primitives.broadcast(x, old.shape) for x, old in zip(inputs, node.inputs, strict=True)
        ]
        recipe = node.with_inputs(full)
        if indices_of(node) and node not in self._failing and not self._is_in_range(node, recipe):
            self._failing.add(node)
        is_sum = node.op == "reduce" and node.attr[0] == "sum"
        return sum_in_float64(recipe) if is_sum and node.dtype == dtypes.float32 else recipe

    def _is_in_range(self, node: Node, recipe: Node) -> bool:
        if not self._found[node].is_affordable:
            return False
        indices = interpret(indices_of(recipe), {}, {})
        sizes = zip(indices, concrete(recipe.inputs[0].shape, {}), strict=False)
        return all(-size <= int(x.min()) and int(x.max()) < size for x, size in sizes)


def spread(compact: Node, compact_shape: Shape, like: Node) -> Node:
    """`compact`, reshaped to `compact_shape` and broadcast to the shape of `like`, at its line."""
    for op, shape in (("reshape", compact_shape), ("broadcast", like.shape)):
        if compact.shape != shape:
            compact = make(op, (compact,), compact.dtype, shape, None, like.line)
    return compact


def sum_in_float64(total: Node) -> Node:
    """NumPy adds along most axes one term at a time, which in float32 is worse than a kernel."""
    (terms,) = total.inputs
    if is_sum_of_products(total):
        wide = primitives.elementwise(
            "mul", *(primitives.cast(x, dtypes.float64) for x in terms.inputs)
        )
    else:
        wide = primitives.cast(terms, dtypes.float64)
    return primitives.cast(primitives.reduce("sum", wide, total.attr[1]), total.dtype)
