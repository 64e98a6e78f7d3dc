"""Replaces the largest constant subgraphs that are worth storing by weights."""

from lumora.compiler.constants import shapes
from lumora.compiler.constants.analysis import SMALL_ELEMENTS, Constants, Trait, is_widening
from lumora.compiler.constants.editing import edit
from lumora.compiler.constants.recipes import Recipes
from lumora.graph import dtypes
from lumora.graph.node import VIEWS, Graph, Node


def fold_subgraphs(constants: Constants) -> Graph:
    """From the results back, stores a constant if that pays, and otherwise tries its operands."""
    recipes, needed = Recipes(constants), set(constants.graph.results)
    chosen = []
    for node in reversed(constants.nodes):
        if node not in needed:
            continue
        if node in constants.found and _is_worth_storing(constants, node) and recipes.recipe(node):
            chosen.append(node)
        else:
            needed.update(node.inputs)
    stored = {node: recipes.stored(node) for node in reversed(chosen)}
    return edit(constants.graph, lambda node, _: stored.get(node)) if stored else constants.graph


def _is_worth_storing(constants: Constants, node: Node) -> bool:
    constant = constants.found[node]
    has_work = constant.traits & (Trait.ARITHMETIC | Trait.REARRANGED)
    if not has_work or constant.traits & Trait.MASK or _is_free(constants, node):
        return False
    is_small = constant.size <= SMALL_ELEMENTS
    if constant.traits & Trait.WEIGHT:
        is_expensive_table = is_small and constant.size <= constant.largest_expensive
        return is_expensive_table or constants.fits_its_sources(node)
    # Integers and conditions stay as they are, for the compiler reasons about their ranges.
    is_hard = constant.largest_expensive or constant.traits & Trait.NOT_AFFINE
    return bool(is_hard) and is_small and constant.size > 1 and node.dtype in dtypes.FLOATS


def _is_free(constants: Constants, node: Node) -> bool:
    """Whether kernels can take this last step at no cost, so that its operand is better stored."""
    if node.op not in VIEWS:
        return is_widening(node)
    source = constants.found[node.inputs[0]]
    if node.op == "reshape":
        is_permuted = source.traits & Trait.PERMUTED
        return not (is_permuted and shapes.merges_axes(node.inputs[0].shape, node.shape))
    if node.op == "slice":
        # The parts of a computed value share one copy of it, so that it is computed once.
        is_shared = constants.readers[node.inputs[0]] > 1 and not source.is_view
        return is_shared and min(node.attr[1]) > 0
    return node.op != "pad"
