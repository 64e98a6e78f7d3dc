"""A site: one node of the graph in index notation, as a law reads it.

Its operands start as loads, with their views turned into indices. A law then asks for the loads
that it wants to see into to be replaced by their definitions.
"""

from collections.abc import Callable, Container
from itertools import count

import numpy as np

from lumora.compiler.constants.derived import is_host_weight
from lumora.compiler.fusion.index_maps import Position, operand_positions, output_axes
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes, split_axis
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.facts import PLAIN_VIEWS, SUMMED_TYPES, GraphFacts
from lumora.graph import dtypes, primitives
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.index import Index
from lumora.graph.interpreter import constant_value
from lumora.graph.node import ELEMENTWISE, Node

MAX_DEFINITIONS = 250  # For each site, to keep compile time linear. `x ** y` takes about half.
MAX_EXPANDED_DEPTH = 128  # The laws recurse over an expression, so its depth is limited.


class Site:
    """`value` is the node's element at each point of `axes`, which cover it in row-major order."""

    def __init__(self, node: Node, facts: GraphFacts, kept: Container[Node]) -> None:
        """`kept` are the nodes that other readers are already known to need as they are."""
        self.node, self.facts, self._kept = node, facts, kept
        self.nodes: dict[Buffer, Node] = {}
        self._buffers: dict[Node, Buffer] = {}
        self._shared: set[Expr] = set()  # The loads that pass through a view which others need.
        self._definitions: dict[Expr, Expr] = {}
        self._numbers = count()
        axes = output_axes(node.shape)
        self.axes = tuple(axis for axis in axes if axis.extent != 1)
        self.value = self.definition(self.load(node, tuple(axis.index for axis in axes)))

    def node_of(self, load: Expr) -> Node:
        return self.nodes[load.attr.buffer]

    def is_dissolvable(self, load: Expr) -> bool:
        node = self.node_of(load)
        is_kept = node in self._kept or load in self._shared
        return node in self.facts.dissolvable and not is_kept

    def load(self, node: Node, at: Position, guarded: bool = False) -> Expr:
        """Buffers are numbered as they are met, so repeated layers give equal expressions."""
        if node not in self._buffers:
            scope = "weight" if is_host_weight(node) and node.dtype in SUMMED_TYPES else "data"
            self._buffers[node] = Buffer(f"in{len(self.nodes)}", node.dtype, node.shape, scope)
            self.nodes[self._buffers[node]] = node
        return ex.load(Access(self._buffers[node], at, guarded))

    def constant(self, values: Array, *at: Index) -> Expr:
        return self.load(primitives.weight(np.array(values, order="C")), at)

    def whole(self, x: Expr) -> Expr:
        """All of the array that `x` reads from, without any zeros around it."""
        node = self.node_of(x) if x.op == "load" else None
        while node and node.op == "pad" and not any(node.attr[1]):
            node = node.inputs[0]
        return self.load(node, tuple(a.index for a in output_axes(node.shape))) if node else x

    def expand(self, root: Expr, wanted: Callable[[Expr], bool]) -> Expr:
        """`root` with each `wanted` load replaced by its definition, and so on within that."""
        done: dict[Expr, Expr] = {}

        def visit(x: Expr, depth: int) -> Expr:
            if x not in done:
                if x.op != "load":
                    args = tuple([visit(arg, depth + 1) for arg in x.args])
                    done[x] = notation.fold_positions(ex.with_args(x, args))
                elif (
                    depth < MAX_EXPANDED_DEPTH
                    and wanted(x)
                    and (definition := self.definition(x)) is not x
                ):
                    done[x] = visit(definition, depth)
                else:
                    done[x] = x
            return done[x]

        return visit(root, 0)

    def definition(self, load: Expr) -> Expr:
        """One operation on loads, or `load` itself if there is no more to say about it."""
        if load not in self._definitions and len(self._definitions) < MAX_DEFINITIONS:
            _, at, guarded = load.attr
            self._definitions[load] = self._define(self.node_of(load), at, guarded) or load
        return self._definitions.get(load, load)

    def set_value(self, value: Expr) -> None:
        """Axes that a reshape has merged, such as batch and heads, are taken apart again."""
        while split := notation.divided_axis(value):
            axis, outer, inner = split
            value = split_axis(value, axis, outer, inner)
            self.axes = replace_axes(self.axes, {axis: (outer, inner)})
        self.value = value

    def _read(self, node: Node, at: Position, guarded: bool) -> Expr:
        """It stops at a reshape that divides an index, unless a law asks to see further."""
        is_shared = False
        while node.op in PLAIN_VIEWS:
            ((source, inner),) = operand_positions(node, at, _no_look_up)
            if not _divisions(inner) <= _divisions(at):
                break
            is_shared |= node not in self.facts.dissolvable
            node, at = source, inner
        if node.op == "const":
            return ex.make("const", (), node.dtype, node.attr)
        if node.op == "arange":
            return ex.integer(at[0] + node.attr)
        load = self.load(node, at, guarded)
        if is_shared:
            self._shared.add(load)
        return load

    def _define(self, node: Node, at: Position, guarded: bool) -> Expr | None:
        """Under a pad, loads are `guarded`. What they give out of bounds is never selected."""
        if node.op in ELEMENTWISE:
            args = (self._read(x, at, guarded) for x in node.inputs)
            return notation.fold_positions(ex.compute(node.op, *args, dtype=node.dtype))
        if node.op in PLAIN_VIEWS and ix.length(at) <= ix.MAX_INDEX_ATOMS // 2:
            return self._read(*operand_positions(node, at, _no_look_up)[0], guarded)
        if node.op == "reduce":
            return self._define_reduction(node, at, guarded)
        if node.op == "pad":
            ((source, inner),) = operand_positions(node, at, _no_look_up)
            sides = zip(inner, source.shape, node.shape, strict=True)
            inside = ex.all_of(notation.is_within(i, n) for i, n, new in sides if n != new)
            fill = ex.make("const", (), node.dtype, node.attr[1])
            return ex.compute("select", inside, self._read(source, inner, True), fill)
        if node.op == "gather":
            return self._define_gather(node, at, guarded)
        return self._define_scatter(node, at, guarded) if node.op == "scatter" else None

    def _define_reduction(self, node: Node, at: Position, guarded: bool) -> Expr | None:
        (kind, dimensions), (terms,) = node.attr, node.inputs
        sizes = {i: terms.shape[i] for i in dimensions}
        if any(ix.high(size) <= 1 and size != 1 for size in sizes.values()):
            return None  # No index can tell such an axis from an empty one.
        axes, kept = {i: Axis(f"r{next(self._numbers)}", n) for i, n in sizes.items()}, iter(at)
        inner = tuple(axes[i].index if i in axes else next(kept) for i in range(len(terms.shape)))
        body = self._read(terms, inner, guarded)
        if terms.op == "mul":
            body = self._define(terms, inner, guarded) or body
        return notation.reduction(kind, body, [x for x in axes.values() if x.extent != 1])

    def _define_gather(self, node: Node, at: Position, guarded: bool) -> Expr | None:
        source, *indices = node.inputs
        rank = len(indices[0].shape)
        places = [self._index(x, at[:rank], n) for x, n in zip(indices, source.shape, strict=False)]
        known = [place for place in places if place is not None]
        return self._read(source, (*known, *at[rank:]), guarded) if known == places else None

    def _define_scatter(self, node: Node, at: Position, guarded: bool) -> Expr | None:
        """Only one that sets a strided slice."""
        base, values, *indices = node.inputs
        own = output_axes(indices[0].shape)
        sources: dict[ix.Atom, Index] = {}
        conditions = []
        for index, size, position in zip(indices, base.shape, at, strict=False):
            place = self._index(index, tuple(axis.index for axis in own), size)
            terms, start = ix.parts(0 if place is None else place)
            if node.attr != "set" or place is None or len(terms) > 1:
                return None
            axis, step = terms[0] if terms else (Axis("", 1), 1)
            if axis in sources or step < 0 or not isinstance(axis, Axis):
                return None
            source, remainder = ix.divide(position - start, step)
            conditions += [ex.is_nonnegative(-remainder), notation.is_within(source, axis.extent)]
            sources |= {axis: source} if terms else {}
        if any(axis.extent != 1 and axis not in sources for axis in own):
            return None
        inner = (*(sources.get(axis, 0) for axis in own), *at[len(indices) :])
        branches = self._read(values, inner, True), self._read(base, at, guarded)
        return ex.compute("select", ex.all_of(conditions), *branches)

    def _index(self, indices: Node, at: Position, size: Index) -> Index | None:
        """An element of a constant vector that counts in steps, or that repeats each number."""
        if indices not in self.facts.constant:
            return None
        while indices.op in PLAIN_VIEWS:
            ((indices, at),) = operand_positions(indices, at, _no_look_up)
        moving = [i for i, n in zip(at, indices.shape, strict=True) if n != 1]
        if len(moving) > 1 or (values := constant_value(indices)) is None or not values.size:
            return None
        values = values.ravel().astype(dtypes.int64)
        if values.min() < 0 or values.max() >= ix.low(size):
            return None  # A bad index must still raise.
        return _pattern(values, moving[0] if moving else 0)


def _divisions(at: Position) -> set[ix.Atom]:
    atoms = (atom for position in at for atom in ix.atoms(position))
    return {x for x in atoms if isinstance(x, ix.NonlinearAtom) and x.op in ("//", "%")}


def _pattern(values: Array, position: Index) -> Index | None:
    first, counts = int(values[0]), np.arange(len(values))
    copies, step = int((values == first).sum()), int(values[min(1, len(values) - 1)]) - first
    if (values == first + step * counts).all():
        return first + step * position
    return first + position // copies if (values == first + counts // copies).all() else None


def _no_look_up(indices: Node, at: Position, size: Index) -> Index:
    raise AssertionError("views have no indices")
