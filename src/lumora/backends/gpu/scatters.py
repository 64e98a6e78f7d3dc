"""Runs a scatter in parallel, though its indices may repeat.

As written, one thread takes the indices in order. Here each index has tiles of its own, and those
of a repeated index leave the work to its last occurrence. To find that, a tile reads all of the
indices, so the cost model chooses between the two ways. Neither needs atomic operations.
"""

from dataclasses import replace
from typing import NamedTuple

from lumora.backends.gpu.tiler import GpuTileBuilder
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr, LoadedIndex
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import Conditional, TileProgram, loads
from lumora.graph import dtypes
from lumora.graph import index as ix


class Scatter(NamedTuple):
    """A scatter whose written position depends on `axis` only through the index `loaded`."""

    axis: Axis
    loaded: LoadedIndex

    def is_same(self, one: ix.Index, other: ix.Index) -> Expr:
        """Whether the indices at two positions along the axis name one element."""
        a, b = (
            self._wrap_negative(ex.substitute(self.loaded.value, {self.axis: i}))
            for i in (one, other)
        )
        return ex.all_of(ex.negation(ex.compute("less", *pair)) for pair in ((a, b), (b, a)))

    def _wrap_negative(self, index: Expr) -> Expr:
        wide = ex.compute("cast", index, dtype=dtypes.int64)
        is_negative = ex.compute("less", wide, ex.const(0, dtypes.int64))
        wrapped = ex.compute("add", wide, ex.integer(self.loaded.extent))
        return ex.compute("select", is_negative, wrapped, wide)


def find_scatter(region: Region) -> Scatter | None:
    """The region's scatter, if it can run in parallel.

    It must have one serial axis longer than 1 and no reductions, and must not read its target.
    """
    serial = [axis for axis in region.serial if axis.high]
    if len(serial) != 1 or len(region.targets) != 1 or ex.reductions(region.roots):
        return None
    (axis,), (target,) = serial, region.targets
    moving = [atom for i in target.at for atom, _ in ix.parts(i)[0] if axis in atom.free]
    index = moving[0] if len(moving) == 1 else None
    if not isinstance(index, LoadedIndex) or index.index not in target.at:
        return None
    others = [x for x in region.axes if x != axis]
    is_apart = index.free.isdisjoint(others) and all(
        x.extent == 1 or x not in region.serial for x in others
    )
    is_read = any(x.attr.buffer == target.buffer for x in loads(*region.values, index.value))
    is_summable = region.mode == "set" or target.buffer.dtype in (*dtypes.FLOATS, *dtypes.INTEGERS)
    # An unsigned index that is too large would seem negative, and so might equal a good one.
    if index.value.dtype == dtypes.uint64 or any(axis in ix.free(x.extent) for x in others):
        return None
    return Scatter(axis, index) if is_apart and is_summable and not is_read else None


def without_order(region: Region, scatter: Scatter) -> Region:
    """Makes the axis parallel. In a scatter-add, each index sums all of its repeats' values."""
    (value,), axis = region.values, scatter.axis
    if region.mode == "add":
        each = Axis("occurrence", axis.extent)
        term, zero = ex.substitute(value, {axis: each.index}), ex.const(0, value.dtype)
        term = ex.compute("select", scatter.is_same(axis.index, each.index), term, zero)
        value = ex.make("sum", (term,), value.dtype, (each,))
    return replace(region, values=(value,), serial=region.serial - {axis})


def only_at_last_occurrence(
    program: TileProgram, scatter: Scatter, builder: GpuTileBuilder
) -> TileProgram:
    """Skips each tile whose index occurs again later. `program` must have one index per tile."""
    (own,) = (var.index for var, _ in program.grid if var.name == f"tile_{scatter.axis}")
    other = Axis("later", scatter.axis.extent)
    builder.axes.append(other)
    builder.scopes.append([])
    is_later = ex.is_nonnegative(other.index - own - 1)
    repeats = builder.emit_any(ex.all_of([is_later, scatter.is_same(own, other.index)]))
    is_last = ex.compute("less", repeats, ex.const(1, repeats.dtype))
    return replace(program, body=(*builder.scopes.pop(), Conditional(is_last, program.body)))
