"""A stored node, with everything that is inlined into it, as a region in index form."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from lumora.compiler.fusion.index_maps import output_axes, reads, reduced_axes, selected
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Buffer, Expr, LoadedIndex, Region
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Shape, Term, Var
from lumora.graph.node import VIEWS, Node

MAX_SUM_TERMS = 4096  # Terms that one accumulator adds up in a row; it bounds the rounding error.
Panels = Mapping[Node, ex.Panel]
Places = Mapping[Node, Shape]


class FusionGroup(NamedTuple):
    region: Region
    operands: list[Node]  # The node behind each of the region's buffers. Results come first.
    lines: list[str]
    sums: Places  # The reductions that it computes, and where.


class _Builder:
    def __init__(self, stored: Collection[Node], panels: Panels, along: Collection[Node]) -> None:
        self.stored, self.panels, self.along = stored, panels, along
        self.sums: dict[Node, Shape] = {}
        self.buffers: dict[Node, Buffer] = {}  # Those that are read.
        self.lines: dict[str, None] = {}
        self.known: dict[tuple[Node, Shape, bool], Expr] = {}

    def read(self, node: Node, at: Shape, padded: bool = False) -> Expr:
        if ix.high(ix.count(node.shape)) == 0:
            return ex.const(0, node.dtype)
        while node.op in VIEWS and node.op != "pad" and node not in self.stored:
            ((node, at),) = reads(node, at, self.lookup)
        if node in self.stored and node not in self.along:
            return self.load(node, at, padded)
        if (node, at, padded) not in self.known:
            self.known[node, at, padded] = self.inline(node, at, padded)
        return self.known[node, at, padded]

    def load(self, node: Node, at: Shape, padded: bool) -> Expr:
        # A state that was just written to is still mostly in main memory.
        op = "state" if node.op == "scatter" and node.inputs[0].op == "state" else node.op
        scope, name = op if op in ("weight", "state") else "data", f"in{len(self.buffers) + 1}"
        new = Buffer(name, node.dtype, node.shape, scope, self.panels.get(node))
        return ex.load(Access(self.buffers.setdefault(node, new), at, padded))

    def lookup(self, indices: Node, at: Shape, size: Index) -> Index:
        value = self.read(indices, at)
        known = ex.as_index(value)
        if known is not None and ix.low(known) >= 0 and ix.high(known - size) < 0:
            return known
        return LoadedIndex(value, size).index

    def inline(self, node: Node, at: Shape, padded: bool = False) -> Expr:
        if node.op == "const":
            return ex.make("const", (), node.dtype, node.attr)
        if node.op == "arange":
            return ex.integer(at[0] + node.attr)
        self.lines[node.line] = None
        sources = reads(node, at, self.lookup)
        args = [self.read(x, x_at, padded or node.op == "pad") for x, x_at in sources]
        if node.op == "pad":
            fill = ex.make("const", (), node.dtype, node.attr[1])
            return ex.compute("select", _inside(node, sources[0][1]), args[0], fill)
        if node.op == "reduce":
            self.sums.setdefault(node, at)
            return _reduce(node.attr[0], args[0], reduced_axes(node, at))
        if node.op in (*VIEWS, "gather"):
            return args[0]
        return ex.compute(node.op, *args, dtype=node.dtype)


def _inside(pad: Node, at: Shape) -> Expr:
    """Whether `at` lies within the array that is padded."""
    inside = ex.const(True, dtypes.bool_)
    for position, size, padded in zip(at, pad.inputs[0].shape, pad.shape, strict=True):
        for margin in (position, size - 1 - position) if size != padded else ():
            inside = ex.compute("bitand", inside, ex.holds(margin))
    return inside


def _reduce(kind: str, body: Expr, axes: tuple[Axis, ...]) -> Expr:
    """Only a reduction's first axis is cut into blocks, so long inner axes get their own."""
    axes = tuple(axis for axis in axes if axis.extent != 1)
    if ix.high(ix.count(axis.extent for axis in axes[1:])) > MAX_SUM_TERMS:
        body, axes = _reduce(kind, body, axes[1:]), axes[:1]
    return ex.make(kind, (body,), body.dtype, axes) if axes else body


def build(
    root: Node, stored: set[Node], panels: Panels, along: Places, copy: bool = False
) -> FusionGroup:
    """The region that computes `root`, or with `copy` one that reads it from where it is stored.

    It computes the nodes of `along` too, each at a position in terms of the axes of `root`.
    """
    builder, out = _Builder(stored, panels, along), Buffer("out", root.dtype, root.shape)
    scatters = root.op == "scatter" and not copy
    axes = output_axes(root.inputs[1].shape if scatters else root.shape)
    at = where = tuple(axis.index for axis in axes)
    if copy:
        value = builder.load(root, at, padded=False)
    elif scatters:
        where = selected(root, root.inputs[2:], at, builder.lookup)
        value = builder.read(root.inputs[1], at)
    else:
        value = builder.inline(root, at)
    alone = {_deciding_axis(position) for position in where}
    axes = tuple(axis for axis in axes if axis.extent != 1)
    serial = frozenset(axis for axis in axes if axis not in alone)
    values = (value, *(builder.inline(x, at) for x, at in along.items()))
    outs = [out, *(Buffer(f"out{i}", x.dtype, x.shape) for i, x in enumerate(along, 1))]
    targets = tuple(map(Access, outs, [where, *along.values()]))
    buffers, mode = (*outs, *builder.buffers.values()), root.attr if scatters else "set"
    region = _remove_divisions(Region(axes, targets, values, buffers, serial, mode))
    region.verify()
    lines = sorted({*builder.lines, root.line})
    return FusionGroup(region, [root, *along, *builder.buffers], lines, builder.sums)


def _deciding_axis(position: Index) -> Atom | None:
    """The axis that alone moves a position, and so gives each of its elements another target."""
    moving = [(a, c) for a, c in ix.parts(position)[0] if any(isinstance(v, Axis) for v in a.free)]
    if len(moving) != 1:
        return None
    ((atom, _),) = moving
    if isinstance(atom, LoadedIndex) and (inner := ex.as_index(atom.value)) is not None:
        # Counted from the end, a position could meet one that is a whole extent away.
        reach = sum(abs(c) * a.high for a, c in ix.parts(inner)[0] if isinstance(a, Axis))
        return _deciding_axis(inner) if reach < ix.low(atom.extent) else None
    return atom


def _remove_divisions(region: Region) -> Region:
    """Split each axis that is divided by a factor of its extent: `a // 4` becomes an axis."""
    terms = (a for x in region.exprs for i in x.indices for a in ix.atoms(i) if isinstance(a, Term))
    for term in terms:
        for axis, step in ix.parts(term.left)[0]:
            extent, by = axis.extent if isinstance(axis, Axis) else None, term.right
            if term.op in ("//", "%") and isinstance(extent, int) and isinstance(by, int):
                assert isinstance(axis, Axis)
                if step == 1 and extent > by and extent % by == 0 and axis not in region.serial:
                    halves = Axis(f"{axis}h", extent // by), Axis(f"{axis}l{extent}", by)
                    return _remove_divisions(_split(region, axis, *halves))
    return region


def _split(region: Region, axis: Axis, outer: Axis, inner: Axis) -> Region:
    values: dict[Var, Index] = {axis: outer.index * inner.extent + inner.index}

    def among(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(new for old in axes for new in ((outer, inner) if old == axis else (old,)))

    def rebind(x: Expr) -> Expr | None:
        if x.op not in ex.REDUCTIONS or axis not in x.attr:
            return None
        body = ex.substitute(ex.rewrite(x.args[0], rebind), values)
        return ex.make(x.op, (body,), x.dtype, among(x.attr))

    targets = tuple(ex.substitute(ex.load(target), values).attr for target in region.targets)
    results = tuple(ex.substitute(ex.rewrite(x, rebind), values) for x in region.values)
    return replace(region, axes=among(region.axes), targets=targets, values=results)
