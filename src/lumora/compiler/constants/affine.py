"""Collapses chains of additions and multiplications by constants, such as a batch norm.

    ((s + bias) - mean) * r * gamma + beta  =  s * scale + shift

That form rounds `s * scale` before the shift cancels most of it. If `s` is a sum of products, it
nearly always has an error of that order already. Any other value may be exact, as `x` is in
`(x - 1e7) * k`, so there only neighbouring multiplications are merged.

Adding a literal other than zero ends a chain, because functions such as `round` add literals in an
order that matters.
"""

from itertools import groupby, pairwise
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from lumora.compiler.constants import shapes
from lumora.compiler.constants.analysis import SMALL_ELEMENTS, Constants, Trait, literal_value
from lumora.compiler.constants.editing import edit
from lumora.compiler.constants.recipes import Recipes, spread
from lumora.compiler.constants.scaling import WeightScaler, comes_from_products
from lumora.graph import dtypes
from lumora.graph.dtypes import Array
from lumora.graph.node import Graph, Node, Weight, make

# A sum of products can be exact too, as one of integers is. So a shift is moved past a scale only
# if rounding it costs less than this, which in float32 lets a batch norm shift by 800 deviations.
_MAX_SHIFT_ERROR = 1e-4


class Step(NamedTuple):
    """One node of a chain: a reshape, a permutation, or arithmetic with a `coefficient`."""

    node: Node
    position: int  # Which of its operands the chain comes through.
    coefficient: Node | None = None

    @property
    def operand(self) -> Node:
        return self.node.inputs[self.position]


class Coefficients(NamedTuple):
    """In float64 and in compact shapes. None stands for a scale of one, or a shift of zero."""

    scale: Array | None
    shift: Array | None


def collapse_affine_chains(constants: Constants) -> Graph:
    chains, seen = _Chains(constants), set[Node]()
    for node in reversed(constants.nodes):
        if node.op in ("add", "mul", "div") and node not in seen:
            steps = chains.ending_at(node)
            seen.update(step.node for step in steps)
            if steps:
                chains.collapse(steps)
    return edit(constants.graph, chains.rewritten) if chains.endings else constants.graph


class _Chains:
    """Each step has one reader, so a chain is rewritten by editing its nodes one at a time."""

    def __init__(self, constants: Constants) -> None:
        self.constants, self.recipes = constants, Recipes(constants)
        self.scaler = WeightScaler(constants, self.recipes)
        self.terms = {node.inputs[0] for node in constants.nodes if node.op == "reduce"}
        self.dropped: dict[Node, int] = {}  # Each is replaced by its operand at this position.
        self.endings: dict[Node, Coefficients] = {}  # What follows the last step of each chain.

    def ending_at(self, node: Node) -> list[Step]:
        """The longest chain that ends at `node`, in the order of evaluation."""
        if not (step := self._step(node)):
            return []
        steps = [step]
        while self.constants.readers[step.operand] == 1 and (step := self._step(step.operand)):
            steps.append(step)
        return steps[::-1]

    def collapse(self, steps: list[Step]) -> None:
        if comes_from_products(steps[0].operand) and self._merge(list(steps), into_weights=True):
            return
        for is_addition, run in groupby(steps, lambda step: step.node.op == "add"):
            if not is_addition:
                self._merge(list(run), into_weights=False)

    def rewritten(self, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in self.dropped:
            return self.scaler.rewritten(node, inputs)
        value = inputs[self.dropped[node]]
        for op, values in zip(("mul", "add"), self.endings.get(node, ()), strict=False):
            if values is not None:
                weight = Weight(np.array(values.squeeze(), node.dtype, order="C"))
                stored = make("weight", (), node.dtype, weight.data.shape, weight, node.line)
                operands = value, spread(stored, values.shape, node)
                value = make(op, operands, node.dtype, node.shape, None, node.line)
        return value

    def _has_weight(self, step: Step) -> bool:
        constant = step.coefficient and self.constants.found[step.coefficient]
        return bool(constant and constant.traits & Trait.WEIGHT)

    def _step(self, node: Node) -> Step | None:
        found = self.constants.found
        if node in found or node.dtype not in dtypes.FLOATS or 0 in node.shape:
            return None
        if node.op in ("reshape", "permute"):
            return Step(node, 0)
        if node.op not in ("add", "mul", "div") or (node.op == "mul" and node in self.terms):
            return None
        position = 0 if node.op == "div" or node.inputs[1] in found else 1
        coefficient = node.inputs[1 - position]
        constant = found.get(coefficient)
        if not constant or constant.size > SMALL_ELEMENTS or constant.traits & Trait.MASK:
            return None
        if node.op == "add" and not constant.traits & Trait.WEIGHT:
            return Step(node, position, coefficient) if literal_value(coefficient) == 0 else None
        return Step(node, position, coefficient)

    def _merge(self, steps: list[Step], into_weights: bool) -> bool:
        """Whether `steps` could be replaced by fewer."""
        # A literal scale needs no load, so it is merged only with a scale that does.
        loads_scale = any(step.node.op != "add" and self._has_weight(step) for step in steps)
        while steps and not (steps[-1].coefficient if loads_scale else self._has_weight(steps[-1])):
            steps.pop()
        arithmetic = [step for step in steps if step.coefficient]
        saves_steps = len(arithmetic) > len({step.node.op == "add" for step in arithmetic})
        into_weights &= loads_scale
        if not (saves_steps or into_weights):
            return False
        merged, last = self._coefficients(steps), steps[-1].node
        if merged is None or not _is_in_range(merged, last.dtype):
            return False
        if merged.shift is not None and _scales_a_shift(arithmetic):
            error = np.abs(merged.shift).max() * np.finfo(last.dtype).eps
            if error > _MAX_SHIFT_ERROR:
                return False
        path = [step.node for step in steps if step.coefficient is None]
        scale = merged.scale if into_weights else None
        if scale is not None and self.scaler.scale(path, steps[0].operand, scale):
            merged, saves_steps = merged._replace(scale=None), True
        if saves_steps:
            self.dropped.update((step.node, step.position) for step in arithmetic)
            self.endings[last] = merged
        return saves_steps

    def _coefficients(self, steps: list[Step]) -> Coefficients | None:
        """None if one cannot be computed, or would be larger than those that it stands for."""
        parts: list[Array | None] = [None, None]  # The scale and the shift so far.
        for node, _, coefficient in steps:
            if coefficient is None:
                moved = [x if x is None else _through_view(x, node) for x in parts]
                if any((x is None) != (y is None) for x, y in zip(parts, moved, strict=True)):
                    return None
                parts = moved
                continue
            if (values := self.recipes.values(coefficient)) is None:
                return None
            sizes = [x.shape for x in (*parts, values) if x is not None]
            if prod(np.broadcast_shapes(*sizes)) > max(map(prod, sizes)):
                return None
            parts = _after(node.op, values.astype(np.float64), *parts)
        return Coefficients(*parts)


def _scales_a_shift(arithmetic: list[Step]) -> bool:
    return any(a.node.op == "add" and b.node.op != "add" for a, b in pairwise(arithmetic))


def _after(op: str, values: Array, scale: Array | None, shift: Array | None) -> list[Array | None]:
    """The scale and the shift after one more step."""
    with np.errstate(all="ignore"):
        if op == "add":
            return [scale, values if shift is None else np.asarray(shift + values)]
        apply = np.multiply if op == "mul" else np.divide
        scale = np.asarray(apply(1.0 if scale is None else scale, values))
        return [scale, None if shift is None else np.asarray(apply(shift, values))]


def _through_view(values: Array, view: Node) -> Array | None:
    if view.op == "permute":
        return values.transpose(view.attr)
    return shapes.reshape_compact(values, view.inputs[0].shape, view.shape, SMALL_ELEMENTS)


def _is_in_range(merged: Coefficients, dtype: dtypes.DType) -> bool:
    """Whether the scale keeps its precision in `dtype`, and the shift is far from overflow."""
    limits = np.finfo(dtype)
    if merged.scale is not None:
        scale = np.abs(merged.scale)
        if not ((scale == 0) | ((scale >= limits.tiny) & (scale <= limits.max))).all():
            return False
    return merged.shift is None or bool((np.abs(merged.shift) <= sqrt(limits.max)).all())
