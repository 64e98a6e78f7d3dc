"""Tiling for a processor with vector registers: vectorisation, operand packing and epilogues.

This file says which of those are legal. The policy chooses among them.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import count, pairwise

from lumora.compiler.choices import Chooser, Kind
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer, Panel
from lumora.compiler.ir.expr import MAX_SUM_TERMS, Axes, Axis, Expr
from lumora.compiler.ir.tiles import (
    RegisterTile,
    Stage,
    access_at,
    loads,
    possible_values,
    reuse,
    stride,
)
from lumora.compiler.ir.windows import footprint
from lumora.compiler.lowering.lookahead import can_prefetch
from lumora.compiler.policy.interface import LoopNest
from lumora.compiler.target import CACHE_LINE_BYTES, MIN_LANES
from lumora.compiler.tiling.builder import TileBuilder
from lumora.compiler.tiling.halos import store_footprint
from lumora.compiler.tiling.partition import can_partition
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Var

# Rows whose stride is a multiple of this would map to a few cache sets and evict one another, so
# such a row of a local buffer is padded by a cache line.
PADDED_STRIDE_BYTES = 1024


class VectorTileBuilder(TileBuilder):
    stores_halos = True
    max_block_terms = MAX_SUM_TERMS  # One accumulator may have to add all of a block's terms.

    def allocate(
        self, axes: Axes, dtype: DType, vector_axis: Axis | None, panel_width: int = 0
    ) -> Access:
        """`vector_axis` goes innermost, padded to whole vectors, and in panels if asked."""
        if vector_axis is None or vector_axis not in axes:
            return self.local_buffer(axes, dtype, {})
        length, most_lanes = vector_axis.high + 1, self.target.vector_bytes // 4  # Of float32.
        length += -length % most_lanes
        order = sorted(axes, key=lambda axis: axis == vector_axis)
        panel = Panel(len(axes) - 1, panel_width) if 0 < panel_width < length else None
        if not panel and len(axes) > 1 and length * dtype.itemsize % PADDED_STRIDE_BYTES == 0:
            length += max(CACHE_LINE_BYTES // dtype.itemsize, most_lanes)
        return self.local_buffer(order, dtype, {vector_axis: length}, panel)

    def register_tile(self, name: str, nest: LoopNest) -> RegisterTile:
        # Dot instructions take whole vectors only.
        has_masks = self.target.has_masks and not ex.reductions([nest.value])
        lanes = _vector_lanes(nest, self.target.vector_bytes, has_masks)
        choose = replace(self.choose, prefix=f"{self.choose.prefix}{name} ")
        tile = self.policy.register_tile(nest, lanes, choose if name else Chooser({}))
        most_lanes = lanes[tile.vector_axis] if tile.vector_axis else 1
        assert most_lanes % tile.lanes == 0, "illegal vectors"
        assert tile.row_axis in (None, *{*nest.axes} - {tile.vector_axis}), "illegal rows"
        if self.in_fallback:
            tile = RegisterTile(tile.vector_axis, tile.lanes, dot_unroll=tile.dot_unroll)
        return tile._replace(has_masks=has_masks)

    def copy_operands(self, name: str, kind: str, nest: LoopNest, registers: RegisterTile) -> Expr:
        """Packs operands, as a BLAS does: each copy is laid out for the stage's register tile."""
        numbers = count(1)

        def pack(x: Expr) -> Expr | None:
            is_legal = x.dtype != bool and ex.axes_of(x) <= {*nest.all_axes}
            if x in self.materialised or not is_legal:
                return self.materialised.get(x)
            if not (options := self.policy.copy_options(x, nest, registers)):
                return None
            label = f"{name} operand{next(numbers)}"
            if not self.choose(f"{label} packed", options):
                return x
            found = footprint(x, nest.axes, nest.reduced)
            is_cut = can_partition(x, self.local_axes(x))
            if (found.positions or is_cut) and not ex.reductions([x]):
                self.materialised[x] = store_footprint(self, found, registers.vector_axis)
                return self.materialised[x]
            if registers.vector_axis not in x.free:
                return self.materialise(x, label)
            panel_width = registers.lanes * registers.vectors if registers.rows > 1 else 0
            to = self.allocate(self.local_axes(x), x.dtype, registers.vector_axis, panel_width)
            source, target = self._flattened(x, to)
            self.materialise(source, label, target)
            del self.materialised[source]
            self.materialised[x] = ex.load(to)
            return self.materialised[x]

        return ex.replace_outermost(nest.value, pack)

    def prefetched_operands(self, name: str, nest: LoopNest, value: Expr) -> tuple[Expr, ...]:
        """The operands of which the reduction prefetches the next block or tile.

        Packing an operand stalls on memory, and so does the first pass over one that is reread in
        place. The arithmetic that follows leaves memory idle.
        """
        plain = (x for x in loads(nest.value) if x.attr.buffer.scope != "local")
        moving = [x for x in plain if not x.attr.buffer.panel and can_prefetch(x, nest.all_axes)]
        packed = [x for x in moving if x not in loads(value)]
        streams = [x for x in moving if x not in packed and self.policy.is_stream(x, nest)]
        found: list[Expr] = []
        for label, operands in ("operands", packed), ("streams", streams):
            options = [True, False] if operands and not self.in_fallback else [False]
            if self.choose(f"{name} {label} prefetched", options, Kind.UNPRICED):
                found += operands
        return tuple(found)

    def _flattened(self, x: Expr, to: Access) -> tuple[Expr, Access]:
        """The same copy, with neighbouring axes merged if source and target are both contiguous.

        A filter's channels and taps then make rows that are long enough to transpose in registers.
        """
        if x.op != "load" or x.parts or x.attr.guarded or x.attr.buffer.panel:
            return x, to
        # An index that is cut into panels cannot run on past its own dimension.
        in_panels = ix.free(to.at[to.buffer.panel.axis]) if to.buffer.panel else frozenset()
        for outer, inner in pairwise(self.local_axes(x)):
            if inner in in_panels:
                continue
            steps = [(stride(side, outer), stride(side, inner)) for side in (x.attr, to)]
            is_short = isinstance(inner.extent, int) and inner.extent < self.target.panel // 2
            # The merged index overruns its dimension. Waits between kernels are derived from the
            # indices that move with the tile, so it must not be one of those.
            moved = {v for i in x.attr.at if {outer, inner} & ix.free(i) for v in ix.free(i)}
            is_in_tile = all(self.depths.get(v, 0) for v in moved - {outer, inner})
            if is_short and is_in_tile and all(m and n and m == n * inner.extent for m, n in steps):
                both = Axis(f"{outer}{inner}", outer.extent * inner.extent)
                self.add_axis(both, outer)
                merged: dict[Var, Index] = {outer: 0, inner: both.index}
                return self._flattened(ex.substitute(x, merged), access_at(to, merged))
        return x, to

    def reuse_inner_sums(self, body: Expr, axis: Axis) -> Expr:
        """Reads the inner sums that an earlier reduction stored, if `axis` was one block there."""
        whole = Axis(f"{axis}'", axis.extent)

        def stored(x: Expr) -> Expr | None:
            load = x.op == "sum" and self.materialised.get(ex.substitute(x, {axis: whole.index}))
            return ex.substitute(load, {whole: axis.index}) if load else None

        return ex.replace_outermost(body, stored) if whole in self.axes else body

    def fuse_epilogue(self, to: Access, value: Expr, axes: Axes, name: str = "") -> bool:
        """Legal right after a reduction with the same axes, if `to` can take its vectors."""
        last = self.scopes[-1][-1] if self.scopes[-1] else None
        if not (isinstance(last, Stage) and last.kind and {*last.axes} == {*axes}):
            return False
        axis, lanes = last.registers.vector_axis, last.registers.lanes
        if axis not in axes or axis is None or stride(to, axis, lanes) != 1:
            return False
        if not (axis.extent % lanes == 0 or last.registers.has_masks):
            return False
        unwritten = last.target.buffer
        invariants = _invariants(value, axes, unwritten)
        parts = ex.walk([value], into=lambda x: x not in invariants)
        options = self.policy.epilogue_options(sum(bool(x.args) for x in parts) - len(invariants))
        if not self.choose(f"{name} joined".strip(), options):
            return False
        self.scopes[-1].pop()  # The invariants are stored before the reduction.
        value = ex.replace_outermost(value, {x: self.materialise(x) for x in invariants}.get)
        self.scopes[-1].append(last)
        epilogue = Stage(
            to, value, last.axes, last.registers, is_epilogue=True, is_piece=bool(name)
        )
        self.scopes[-1].append(epilogue)
        # The reduction's results now stay in registers, so nothing may load them.
        stored = self.materialised.items()
        self.materialised = {
            x: load for x, load in stored if all(y.attr.buffer != unwritten for y in loads(load))
        }
        return True


def _invariants(value: Expr, axes: Axes, results: Buffer) -> list[Expr]:
    """The parts of an epilogue that each register tile would repeat, such as a channel's scale."""

    def is_invariant(x: Expr) -> bool:
        is_shared = x.dtype != bool and set() < ex.axes_of(x) < {*axes} and reuse(x, axes) > 1
        return is_shared and all(y.attr.buffer != results for y in loads(x))

    parts = ex.walk([value], into=lambda x: x.op != "load" and not is_invariant(x))
    return [x for x in parts if x.args and is_invariant(x)]


@lru_cache(maxsize=1 << 12)
def _vector_lanes(nest: LoopNest, vector_bytes: int, has_masks: bool) -> dict[Axis, int]:
    """The axes that can be vectorised, innermost first, and the lanes of the longest vector."""
    parts = ex.walk([nest.value], into=lambda x: x.op != "load")
    # A 64-bit value halves the lanes, unless all lanes share it. Positions are narrowed to 32 bits.
    wide = [x for x in parts if x.dtype.itemsize > 4 and x.op != "index"]
    lanes = {}
    for axis in reversed(nest.all_axes):
        is_wide = nest.value.dtype.itemsize > 4 or any(axis in x.free for x in wide)
        full = vector_bytes // (8 if is_wide else 4)
        if has_masks and possible_values(axis.extent) == frozenset([axis.high + 1]):
            if axis.high + 1 >= min(full, MIN_LANES - 1):  # One partial vector may be all.
                lanes[axis] = min(1 << axis.high.bit_length(), full)
        elif axis.high + 1 >= min(full, MIN_LANES):
            lanes[axis] = min(1 << (axis.high + 1).bit_length() - 1, full)
    return lanes
