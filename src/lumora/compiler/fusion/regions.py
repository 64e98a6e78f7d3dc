"""Builds a region from a materialised node and everything that is fused into it.

A region is one kernel's work, as scalar expressions over named axes: see `ir/expr.py`.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from lumora.compiler.fusion.index_maps import (
    Position,
    operand_positions,
    output_axes,
    reduced_axes,
    selected_position,
)
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes, split_axis
from lumora.compiler.ir.buffers import Access, Buffer, Panel
from lumora.compiler.ir.expr import Axis, Expr, LoadedIndex
from lumora.compiler.ir.region import Region
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, NonlinearAtom
from lumora.graph.node import VIEWS, Node


class Innermost(NamedTuple):
    """An intermediate's layout: `axis` is cut into blocks of `width`, which go innermost.

    With the axis's whole size, [N, C, H, W] is stored as [N, H, W, C], channels last. With 16 it is
    stored as [N, C / 16, H, W, 16].
    """

    axis: int
    width: int

    def access(self, buffer: Buffer, at: Position, guarded: bool = False) -> Access:
        """The element `at`, in a row-major buffer of the stored shape."""
        blocks, position = buffer.shape[self.axis] // self.width, at[self.axis]
        outer, inner = (0, position) if blocks == 1 else ix.divide(position, self.width)

        def arrange(items: Position, outer: Index, inner: Index) -> Position:
            return (*items[: self.axis], outer, *items[self.axis + 1 :], inner)

        stored = buffer._replace(shape=arrange(buffer.shape, blocks, self.width))
        return Access(stored, arrange(at, outer, inner), guarded)


# The nodes that are not row-major: a weight has a `Panel`, and an intermediate an `Innermost`.
Layouts = Mapping[Node, Panel | Innermost]
Positions = Mapping[Node, Position]


class FusionGroup(NamedTuple):
    """A region, and how it relates to the graph."""

    region: Region
    nodes: list[Node]  # The node in each of the region's buffers. Its results come first.
    lines: list[str]  # The user's source lines.
    reductions: Positions  # The reductions that it computes, and at which position.
    siblings: Positions  # Its results after the first, and at which position.
    has_gathers: bool  # Even if their indices were proved in range, and so left no trace.

    @property
    def operands(self) -> list[Node]:
        return self.nodes[len(self.region.targets) :]


def build_group(
    root: Node, materialised: Collection[Node], layouts: Layouts, siblings: Positions
) -> FusionGroup:
    """The kernel that computes `root`, and with it each of `siblings`."""
    builder = _ExprBuilder(materialised, layouts, siblings)
    if root.op == "scatter":
        axes = output_axes(root.inputs[1].shape)
        at = tuple(axis.index for axis in axes)
        target = selected_position(root, root.inputs[2:], at, builder.look_up)
        return builder.finish(root, axes, target, builder.read(root.inputs[1], at), root.attr)
    axes = output_axes(root.shape)
    at = tuple(axis.index for axis in axes)
    return builder.finish(root, axes, at, builder.compute(root, at))


def build_copy(node: Node, layouts: Layouts) -> FusionGroup:
    """The kernel that copies `node` from one buffer to another."""
    builder, axes = _ExprBuilder((), layouts, {}), output_axes(node.shape)
    at = tuple(axis.index for axis in axes)
    return builder.finish(node, axes, at, builder.load(node, at))


class _ExprBuilder:
    """Turns nodes into expressions for one element. `padded` positions may be out of bounds."""

    def __init__(
        self, materialised: Collection[Node], layouts: Layouts, siblings: Positions
    ) -> None:
        self.materialised, self.layouts, self.siblings = materialised, layouts, siblings
        self.reductions: dict[Node, Position] = {}
        self.buffers: dict[Node, Buffer] = {}  # Those that are read.
        self.lines: set[str] = set()
        self.has_gathers = False
        self.computed: dict[tuple[Node, Position, bool], Expr] = {}

    def read(self, node: Node, at: Position, padded: bool = False) -> Expr:
        """A load if the node is materialised, and else the expression that computes it."""
        if ix.high(ix.count(node.shape)) == 0:
            return ex.const(0, node.dtype)
        while node.op in VIEWS and node.op != "pad" and node not in self.materialised:
            ((node, at),) = operand_positions(node, at, self.look_up)
        if node in self.materialised and node not in self.siblings:
            return self.load(node, at, padded)
        if (node, at, padded) not in self.computed:
            self.computed[node, at, padded] = self.compute(node, at, padded)
        return self.computed[node, at, padded]

    def load(self, node: Node, at: Position, padded: bool = False) -> Expr:
        # A state that was just written to is still mostly in main memory, like any state.
        origin = node.inputs[0] if node.op == "scatter" else node
        scope = "weight" if node.op == "weight" else "state" if origin.op == "state" else "data"
        name = self.buffers[node].name if node in self.buffers else f"in{len(self.buffers) + 1}"
        access = self.access(node, Buffer(name, node.dtype, node.shape, scope), at, padded)
        self.buffers[node] = access.buffer
        return ex.load(access)

    def access(self, node: Node, buffer: Buffer, at: Position, padded: bool = False) -> Access:
        layout = self.layouts.get(node)
        if isinstance(layout, Innermost):
            return layout.access(buffer, at, padded)
        return Access(buffer._replace(panel=layout), at, padded)

    def target(self, node: Node, name: str, at: Position) -> Access:
        buffer = Buffer(name, node.dtype, node.shape)
        # A weight is a result only of the kernel that copies it out, row by row.
        return Access(buffer, at) if node.op == "weight" else self.access(node, buffer, at)

    def look_up(self, indices: Node, at: Position, size: Index) -> Index:
        """An index that is provably in range needs neither a load nor a check."""
        self.has_gathers = True
        value = self.read(indices, at)
        known = ex.as_index(value)
        if known is not None and ix.low(known) >= 0 and ix.high(known - size) < 0:
            return known
        return LoadedIndex(value, size).index

    def compute(self, node: Node, at: Position, padded: bool = False) -> Expr:
        if node.op == "const":
            return ex.make("const", (), node.dtype, node.attr)
        if node.op == "arange":
            return ex.integer(at[0] + node.attr)
        self.lines.add(node.line)
        sources = operand_positions(node, at, self.look_up)
        args = [self.read(x, position, padded or node.op == "pad") for x, position in sources]
        if node.op == "pad":
            fill = ex.make("const", (), node.dtype, node.attr[1])
            return ex.compute("select", _is_inside(node, sources[0][1]), args[0], fill)
        if node.op == "reduce":
            self.reductions.setdefault(node, at)
            return _reduce(node.attr[0], args[0], _in_memory_order(reduced_axes(node, at), args[0]))
        if node.op in (*VIEWS, "gather"):
            return args[0]
        return ex.compute(node.op, *args, dtype=node.dtype)

    def finish(
        self, root: Node, axes: tuple[Axis, ...], target: Position, value: Expr, mode: str = "set"
    ) -> FusionGroup:
        """The group that stores `value` at `target` for each point of `axes`."""
        axes = tuple(axis for axis in axes if axis.extent != 1)
        serial = frozenset(axes).difference(map(_sole_axis, target))
        targets, values = [self.target(root, "out", target)], [value]
        for i, (sibling, at) in enumerate(self.siblings.items(), 1):
            targets.append(self.target(sibling, f"out{i}", at))
            values.append(self.compute(sibling, at))
        buffers = (*(access.buffer for access in targets), *self.buffers.values())
        region = _split_divided_axes(Region(axes, (*targets,), (*values,), buffers, serial, mode))
        if isinstance(self.layouts.get(root), Innermost):  # Loops follow the result's memory.
            steps = dict(ix.parts(targets[0].buffer.offset(region.targets[0].at))[0])
            ordered = sorted(region.axes, key=lambda axis: -steps.get(axis, 0))
            region = replace(region, axes=tuple(ordered))
        region.verify()
        nodes, lines = [root, *self.siblings, *self.buffers], sorted({*self.lines, root.line})
        return FusionGroup(region, nodes, lines, self.reductions, self.siblings, self.has_gathers)


def _is_inside(pad: Node, at: Position) -> Expr:
    """Whether `at` lies within the array that is padded."""
    sides = zip(at, pad.inputs[0].shape, pad.shape, strict=True)
    margins = (x for i, size, padded in sides if size != padded for x in (i, size - 1 - i))
    return ex.all_of(map(ex.is_nonnegative, margins))


def _in_memory_order(axes: tuple[Axis, ...], body: Expr) -> tuple[Axis, ...]:
    """A reduction's axes, the largest stride first, if all of its loads agree on that order."""
    if len(axes) < 2:
        return axes
    orders = set()
    for x in ex.walk([body], into=lambda x: x.op not in ex.REDUCTIONS):
        if x.op in ex.REDUCTIONS and not x.free.isdisjoint(axes):
            return axes
        if x.op == "load" and not x.free.isdisjoint(axes):
            steps = dict(ix.parts(x.attr.buffer.offset(x.attr.at))[0])
            if not all(axis in steps for axis in axes if axis.extent != 1):
                return axes
            orders.add(tuple(sorted(axes, key=lambda axis: -abs(steps.get(axis, 0)))))
    return orders.pop() if len(orders) == 1 else axes


def _reduce(kind: str, body: Expr, axes: tuple[Axis, ...]) -> Expr:
    """Only a reduction's first axis is cut into blocks, so long inner axes are nested."""
    axes = tuple(axis for axis in axes if axis.extent != 1)
    if ix.high(ix.count(axis.extent for axis in axes[1:])) > ex.MAX_SUM_TERMS:
        body, axes = _reduce(kind, body, axes[1:]), axes[:1]
    return ex.make(kind, (body,), body.dtype, axes) if axes else body


def _sole_axis(position: Index) -> Atom | None:
    """The axis that alone moves a position, if any. Its iterations never write the same element."""
    terms, _ = ix.parts(position)
    moving = [atom for atom, _ in terms if any(isinstance(var, Axis) for var in atom.free)]
    if len(moving) != 1:
        return None
    (atom,) = moving
    if isinstance(atom, LoadedIndex) and (inner := ex.as_index(atom.value)) is not None:
        # A negative index counts from the end, so two that differ by the extent would collide.
        reach = sum(abs(step) * x.high for x, step in ix.parts(inner)[0] if isinstance(x, Axis))
        return _sole_axis(inner) if reach < ix.low(atom.extent) else None
    return atom


def _split_divided_axes(region: Region) -> Region:
    """Splits each axis that is divided by a factor of its extent, so `a // 4` becomes an axis.

    That turns grouped heads and quantisation blocks into plain loops.
    """
    for atom in (atom for x in region.exprs for index in x.indices for atom in ix.atoms(index)):
        if not (
            isinstance(atom, NonlinearAtom)
            and atom.op in ("//", "%")
            and isinstance(atom.right, int)
        ):
            continue
        for axis, step in ix.parts(atom.left)[0]:
            if not (isinstance(axis, Axis) and isinstance(axis.extent, int)) or step != 1:
                continue
            quotient, remainder = divmod(axis.extent, atom.right)
            if quotient > 1 and not remainder and axis not in region.serial:
                outer, inner = Axis(f"{axis}h", quotient), Axis(f"{axis}l{axis.extent}", atom.right)
                return _split_divided_axes(_split_axis(region, axis, outer, inner))
    return region


def _split_axis(region: Region, axis: Axis, outer: Axis, inner: Axis) -> Region:
    targets = tuple(split_axis(ex.load(x), axis, outer, inner).attr for x in region.targets)
    values = tuple(split_axis(x, axis, outer, inner) for x in region.values)
    axes = replace_axes(region.axes, {axis: (outer, inner)})
    return replace(region, axes=axes, targets=targets, values=values)
