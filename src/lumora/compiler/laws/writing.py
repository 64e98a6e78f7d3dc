"""Writes index notation back as nodes: indices become views, and tables become stored values."""

from collections.abc import Mapping
from functools import partial, reduce

import numpy as np

from lumora.compiler.constants.derived import DerivedWeight
from lumora.compiler.constants.recipes import sum_in_float64
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.laws import views
from lumora.compiler.laws.facts import is_float_sum
from lumora.compiler.laws.rewrite import Rewrite, Table
from lumora.compiler.laws.site import Site
from lumora.graph import dtypes, primitives
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.index import Atom, Index, NonlinearAtom
from lumora.graph.interpreter import constant_value
from lumora.graph.node import Node, make
from lumora.graph.primitives import elementwise
from lumora.graph.rewriting import rewrite

# Labels for `call` nodes, which tell fusion where a rewrite's kernels begin and end. A table
# is stored, and keeps its order of axes too.
TABLE, STORED, NESTED = ("table",), ("stored",), ("nested",)


def write(site: Site, chosen: Rewrite) -> tuple[Node, list[Node]]:
    """The node that replaces the site's, and the checks."""
    writer = Writer(site.nodes, chosen.tables)
    result = writer.kernel(chosen.result, chosen.result_axes(site.axes))
    parts = [chosen.chunked.get(axis, ((axis,), 0)) for axis in site.axes]
    result = primitives.reshape(result, tuple(ix.count(a.extent for a in x) for x, _ in parts))
    shape = tuple(axis.extent for axis in site.axes)
    if result.shape != shape and chosen.result.op != "load":
        # Readers cannot compute it tile by tile. Stored like this, they need not divide an index.
        result = primitives.call(STORED, result, [])
    result = views.sliced(result, tuple(start for _, start in parts), shape, (1,) * len(shape))
    return primitives.reshape(result, site.node.shape), [writer.node(x, ()) for x in chosen.checks]


def evaluate(value: Expr, axes: Axes, nodes: Mapping[Buffer, Node]) -> Array | None:
    """The values along `axes`, or None if they depend on an input or a dynamic size."""
    return constant_value(Writer(nodes, {}).node(value, axes))


class Writer:
    def __init__(self, nodes: Mapping[Buffer, Node], tables: Mapping[Buffer, Table]) -> None:
        self._nodes, self._tables = dict(nodes), tables
        self._written: dict[tuple[Expr, tuple[Axis, ...]], Node] = {}
        self._nested: set[Expr] = set()

    def kernel(self, value: Expr, axes: Axes) -> Node:
        """Like `node`, but the reductions within other reductions are marked as nested."""
        self._nested.update(ex.reductions(x.args[0] for x in ex.reductions([value])))
        return self.node(value, axes)

    def node(self, value: Expr, axes: Axes) -> Node:
        """A node with a dimension for each of `axes`. It is computed only along those it needs."""
        own = tuple(axis for axis in axes if axis in value.free)
        if (value, own) not in self._written:
            self._written[value, own] = self._compute(value, own)
        shape = tuple(axis.extent if axis in own else 1 for axis in axes)
        compact = self._written[value, own]
        compact = primitives.reshape(compact, shape) if own else compact
        return primitives.broadcast(compact, tuple(axis.extent for axis in axes))

    def _compute(self, x: Expr, axes: tuple[Axis, ...]) -> Node:
        shape = tuple(axis.extent for axis in axes)
        if x.op == "const":
            return make("const", (), x.dtype, (), x.attr)
        if x.op == "load":
            return self._load(x.attr, axes)
        if x.op == "index":
            return primitives.cast(self._index(x.attr, axes), x.dtype)
        if x.op == "holds":
            return elementwise("less", self._index(-1, axes), self._index(x.attr, axes))
        if x.op in ex.REDUCTIONS:
            terms = self.node(x.args[0], (*axes, *x.attr))
            total = primitives.reduce(x.op, terms, range(len(axes), len(terms.shape)))
            return primitives.call(NESTED, total, []) if x in self._nested else total
        operands = tuple(self.node(arg, axes) for arg in x.args)
        if x.op == "neg":
            return elementwise("mul", operands[0], self.node(ex.const(-1, x.dtype), axes))
        if x.op == "abs":
            bits = np.dtype(f"i{x.dtype.itemsize}")
            mask = self.node(ex.const(np.iinfo(bits).max, bits), axes)
            cleared = elementwise("bitand", primitives.bitcast(operands[0], bits), mask)
            return primitives.bitcast(cleared, x.dtype)
        return make(x.op, operands, x.dtype, shape)

    def _index(self, index: Index, axes: Axes) -> Node:
        terms, start = ix.parts(index)
        parts = [self._atom(atom, axes) for atom, _ in terms]
        for i, (_, step) in enumerate(terms):
            if step != 1:
                parts[i] = elementwise("mul", parts[i], self._index(step, axes))
        if start or not parts:
            parts.append(self.node(ex.const(start, dtypes.int64), axes))
        return reduce(partial(elementwise, "add"), parts)

    def _atom(self, atom: Atom, axes: Axes) -> Node:
        shape = tuple(axis.extent for axis in axes)
        if atom.free.isdisjoint(axes):
            return primitives.broadcast(
                primitives.reshape(primitives.arange(1, atom.index), ()), shape
            )
        if isinstance(atom, Axis):
            compact = tuple(axis.extent if axis is atom else 1 for axis in axes)
            counts = primitives.reshape(primitives.arange(atom.extent), compact)
            return primitives.broadcast(counts, shape)
        assert isinstance(atom, NonlinearAtom)
        a, b = self._index(atom.left, axes), self._index(atom.right, axes)
        if atom.op == "min":
            return elementwise("select", elementwise("less", a, b), a, b)
        return elementwise({"//": "div", "%": "mod", "*": "mul"}[atom.op], a, b)

    def _load(self, access: Access, axes: tuple[Axis, ...]) -> Node:
        if access.buffer not in self._nodes:
            table = self._table(access.buffer)
            self._nodes[access.buffer] = primitives.reshape(table, access.buffer.shape)
        source, at = self._nodes[access.buffer], access.at
        if access.guarded:
            source, at = views.padded_for(source, at)
        return views.view(source, at, axes) or primitives.gather(
            source, [self._index(position, axes) for position in at]
        )

    def _table(self, buffer: Buffer) -> Node:
        axes, value = self._tables[buffer]
        if buffer.scope != "weight":
            return primitives.call(TABLE, self.kernel(value, axes), [])
        node = self.node(value, axes)
        recipe = rewrite([node], _as_recipe)[node]
        return make("weight", (), node.dtype, node.shape, DerivedWeight(recipe))


def _as_recipe(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    """A recipe starts from stored weights alone, by which its result is cached."""
    if node.op == "call":
        return inputs[0]
    if node.op == "weight" and isinstance(node.attr, DerivedWeight):
        return node.attr.recipe
    is_narrow_sum = is_float_sum(node) and node.dtype == dtypes.float32
    return sum_in_float64(node.with_inputs(inputs)) if is_narrow_sum else None
