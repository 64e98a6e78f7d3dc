"""Tiles for a block of threads: their sizes, and the operands that go through shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from lumora.backends.gpu.hardware import THREADS, Gpu
from lumora.backends.gpu.layouts import power_below
from lumora.backends.gpu.spreading import by_stride, bytes_accessed, product_axes
from lumora.backends.gpu.tensor_cores import (
    PANEL,
    Product,
    choose_product,
    factorise,
    is_computed_here,
    narrow_factors,
)
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axes, Axis, Buffer, Expr, Region, volume
from lumora.compiler.ir.tiles import Stage
from lumora.compiler.tiling.registers import reuse
from lumora.compiler.tiling.tiler import Tiler
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Var

SIZES = tuple(1 << n for n in range(15))
LEAST_WORK, MOST_WORK = 4 * THREADS, 64 * THREADS  # Points in a tile that is no product.


def merge_reduced_axes(root: Expr) -> Expr:
    """One axis for each reduction, so that any part of it can be a block, or go across threads."""

    def change(x: Expr) -> Expr | None:
        inner = [axis.extent for axis in x.attr[1:]] if x.op in ex.REDUCTIONS else []
        if not inner or not all(isinstance(extent, int) and extent for extent in inner):
            return None
        whole = Axis("_".join(a.name for a in x.attr), ix.count(a.extent for a in x.attr))
        places: dict[Var, Index] = {}
        places[x.attr[0]] = whole.index
        for axis in reversed(x.attr[1:]):
            places[x.attr[0]], places[axis] = ix.divide(places[x.attr[0]], axis.extent)
        args = tuple(ex.substitute(merge_reduced_axes(arg), places) for arg in x.args)
        return ex.make(x.op, args, x.dtype, (whole,))

    return ex.rewrite(root, change)


@dataclass(kw_only=True)
class BlockTiler(Tiler):
    gpu: Gpu
    decisions: dict[Buffer, str] = field(default_factory=dict)  # The name of each reduction.
    products: dict[Buffer, Product] = field(default_factory=dict)
    copies: dict[Buffer, Expr] = field(default_factory=dict)
    # The copies that tensor cores read: how far along each axis they are filled, with zeros.
    padded: dict[Buffer, Mapping[Axis, int]] = field(default_factory=dict)
    is_chained: bool = False

    def tile_sizes(self, region: Region) -> dict[Axis, int]:
        """By default a product has square tiles, and other work is shared out evenly."""
        reductions = [x for x in region.exprs if x.op in ex.REDUCTIONS]
        self.is_chained = any(x in ex.walk(y.args) for x in reductions for y in reductions)
        pairs = (product_axes(x.args[0], region.axes, x.attr) for x in reductions if x.op == "sum")
        pair = max(pairs, key=volume, default=[])
        spans = {x: volume({*ex.axes_of(x), *x.attr}) for x in reductions}
        points = max(volume(region.axes), *spans.values(), 1)
        costly = [x for x in reductions if 8 * spans[x] >= points]  # Too much for tiles to repeat.
        work = min(max(points // self.target.workers, LEAST_WORK), MOST_WORK)
        room = 1 if pair else max(2 * work * volume(region.axes) // points - 1, 1)
        side = 128 if volume(region.axes) >= 128 * 128 * self.gpu.multiprocessors // 2 else 64
        sizes = {}
        for axis in reversed(region.axes):
            whole = axis.high + 1
            wanted = side if axis in pair else power_below(room)
            wanted = whole if any(axis not in x.free for x in costly) else wanted
            options = [min(size, whole) for size in (wanted, *SIZES)]
            sizes[axis] = self.choose_size(region, axis, options)
            room = max(room // sizes[axis], 1)
        return {axis: sizes[axis] for axis in region.axes}

    def block_sizes(self, group: list[Expr]) -> list[int]:
        axis, *rest = group[0].attr
        inside = [x for x in ex.walk(x.args[0] for x in group) if x.op in ex.REDUCTIONS]
        wanted = MOST_WORK // volume(rest)
        if inside:
            results = volume(self.local_axes(*inside))
            wanted = min(wanted // results, THREADS if results < 32 else 128)
        elif any(product_axes(x.args[0], self.local_axes(x), x.attr) for x in group):
            is_narrow = self.gpu.mmas and any(narrow_factors(x.args[0]) for x in group)
            wanted = (PANEL if is_narrow else 32) // volume(rest)
            wanted = 256 if self.is_chained and axis.high < 256 else wanted
        return [min(size, axis.high + 1) for size in (power_below(wanted), *SIZES)]

    def is_long(self, body: Expr, reduced: Axes, count: Index) -> bool:
        terms = ix.high(count) * volume(reduced)
        is_long = ix.high(count) > 64 and terms > 1 << 16
        return is_long and self.gpu.has_doubles and not narrow_factors(body)

    def allocate(
        self, axes: list[Axis], dtype: DType, inner: Axis | None, panel: int = 0
    ) -> Access:
        buffer = Buffer(self.name("local"), dtype, tuple(a.high + 1 for a in axes), "local")
        return Access(buffer, tuple(axis.index for axis in axes))

    def reduction(
        self,
        kind: str,
        body: Expr,
        reduced: Axes,
        count: Index | None,
        factor: Expr | None = None,
    ) -> Stage:
        name = f"{kind}{self.names[kind] + 1}"
        axes = [axis for axis in self.local_axes(body, factor or body) if axis not in reduced]
        if self.in_fallback:
            return super().reduction(kind, body, reduced, count, factor)
        product = self.product(name, body, axes, reduced) if kind == "sum" else None
        if product:
            widened = (ex.compute("cast", x, dtype=body.dtype) for x in product.factors[:2])
            body = ex.compute("mul", *widened)
        else:
            body = self.share_operands(name, body, axes, reduced)
        stage = super().reduction(kind, body, reduced, count, factor)
        self.decisions[stage.target.buffer] = name
        self.products |= {stage.target.buffer: product} if product else {}
        return stage

    def product(self, name: str, body: Expr, axes: list[Axis], reduced: Axes) -> Product | None:
        """The stage on tensor cores, with its operands where they read them."""
        factors = factorise(body, axes, reduced)
        found = factors and choose_product(factors, self.gpu, self.choose, name, self.is_chained)
        if not found:
            return None
        mma, (left, right, *_), layout = found
        extents = {x: {a: layout.span(a) for a in self.stored_order(x)} for x in (left, right)}
        # Rows are padded, and the last of a swizzled buffer's panels may be nearly empty.
        slack = 8 if mma.row_digits else PANEL
        needed = sum(2 * prod(n + slack for n in own.values()) for own in extents.values())
        if needed + sum(buffer.nbytes for buffer in self.padded) > self.gpu.shared_bytes:
            return None
        panel = (1, PANEL, 1) if mma.warps > 1 else None
        stays = is_computed_here(left) and not mma.row_digits
        left = left if stays else self.copy(left, extents[left], panel)
        right = self.copy(right, extents[right], panel)
        return found._replace(factors=found.factors._replace(left=left, right=right))

    def share_operands(self, name: str, body: Expr, axes: list[Axis], reduced: Axes) -> Expr:
        """Copy out what several threads would each load or compute, where the schedule says so."""
        is_product = bool(product_axes(body, axes, reduced))
        numbers = iter(range(1, 1 << 30))

        def share(x: Expr) -> Expr | None:
            parts = ex.walk([x], lambda x: x.op != "load")
            loads = [part for part in parts if part.op == "load"]
            if not loads or x.free.isdisjoint(reduced):
                return x
            # A few operations on one load are repeated: the copy stays narrow, and needs no thread.
            is_cheap = x.op != "load" and len(loads) == 1 and len(parts) <= 5
            if reuse(x, axes) == 1 or is_cheap or is_computed_here(x) or x.dtype == bool:
                return None
            fits = volume(ex.axes_of(x)) * x.dtype.itemsize <= self.gpu.shared_bytes // 3
            default = is_product or x.op != "load"
            label = f"{name} operand{next(numbers)} shared"
            return self.copy(x) if fits and self.choose(label, [default, not default]) else x

        return ex.rewrite(body, share)

    def stored_order(self, x: Expr) -> list[Axis]:
        """The axes of `x`, in the order in which the largest of its operands lies in memory."""
        loads = [part.attr for part in ex.walk([x]) if part.op == "load"]
        axes = self.local_axes(x)
        return by_stride(max(loads, key=bytes_accessed), axes)[::-1] if loads else axes

    def copy(
        self, x: Expr, padded: Mapping[Axis, int] | None = None, panel: ex.Panel | None = None
    ) -> Expr:
        axes = self.stored_order(x)
        at = tuple(a.index for a in axes)
        shape = tuple((padded or {}).get(a, a.high + 1) for a in axes)
        for buffer, value in self.copies.items():
            is_alike = (buffer.shape, buffer.panel) == (shape, panel)
            if value is x and is_alike and self.padded.get(buffer) == padded:
                return ex.load(Access(buffer, at))
        buffer = Buffer(self.name("local"), x.dtype, shape, "local", panel)
        self.copies[buffer], self.depths[buffer] = x, self.depth(x)
        self.padded |= {buffer: padded} if padded else {}
        self.scopes[self.depth(x)].append(Stage(Access(buffer, at), x, tuple(axes)))
        return ex.load(Access(buffer, at))
