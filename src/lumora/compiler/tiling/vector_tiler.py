"""Tiles for a processor with vector registers: their sizes, and the operands that they copy."""

from lumora.compiler.choices import Chooser
from lumora.compiler.fusion.regions import MAX_SUM_TERMS
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axes, Axis, Expr, Region, volume
from lumora.compiler.ir.tiles import RegisterTile, Stage, stride
from lumora.compiler.tiling.registers import LIGHT, WORTH_PACKING, choose_registers, reuse
from lumora.compiler.tiling.tiler import LARGEST_COPY, Tiler
from lumora.graph import dtypes

TILE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096, 16384)
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, MAX_SUM_TERMS)
TILE_WORK = 16384  # Points that repay the cost of starting a tile.


class VectorTiler(Tiler):
    def tile_sizes(self, region: Region) -> dict[Axis, int]:
        """By default a tile spans the axes along which it can share work, and little else."""
        reductions = [x for x in region.exprs if x.op in ex.REDUCTIONS]
        operands = [x for x in ex.walk(x.args[0] for x in reductions) if x.op == "load"]
        points = max((volume({*ex.axes_of(x), *x.attr}) for x in reductions), default=1)
        room = max(TILE_WORK * volume(region.axes) // max(points, volume(region.axes)), 1)
        sizes = {}
        for axis in reversed(region.axes):
            whole = axis.high + 1
            if any(axis not in x.free for x in reductions):
                wanted = whole
            elif any(axis not in x.free and x.attr.buffer.nbytes > 4096 for x in operands):
                wanted = 96 if whole > 128 else whole
            else:
                in_panels = any(x.attr.buffer.panel and axis in x.free for x in operands)
                least = 4 * self.target.panel if in_panels and axis == region.axes[-1] else 1
                wanted = max(size for size in TILE_SIZES if size <= max(room, least))
            unit = self.target.panel if whole > 2 * self.target.panel else 1
            shares = [-(-whole // (n * self.target.workers * unit)) * unit for n in (1, 2, 4)]
            largest = max(TILE_SIZES[-1], wanted) if reductions else whole
            options = [min(size, whole, largest) for size in (wanted, *TILE_SIZES, *shares, whole)]
            sizes[axis] = self.choose_size(region, axis, options)
            room = max(room // sizes[axis], 1)
        return {axis: sizes[axis] for axis in region.axes}

    def block_sizes(self, group: list[Expr]) -> list[int]:
        axis, *rest = group[0].attr
        is_nested = any(map(self.needs_stage, ex.walk(x.args[0] for x in group)))
        is_product = sum(axis.high >= 16 for axis in self.local_axes(*group)) > 1
        whole, sizes = axis.high + 1, []
        for terms in (128 if is_nested else 1024 if is_product else MAX_SUM_TERMS, *BLOCK_SIZES):
            most = min(max(terms // volume(rest), 1), whole)
            even = (n for n in range(most, most // 2, -1) if axis.extent == whole // n * n)
            sizes.append(next(even, most))
        return sizes

    def recall(self, body: Expr, axis: Axis) -> Expr:
        whole = Axis(f"{axis}'", axis.extent)

        def kept(x: Expr) -> Expr | None:
            found = x.op == "sum" and self.kept.get(ex.substitute(x, {axis: whole.index}))
            return ex.substitute(found, {whole: axis.index}) if found else None

        return ex.rewrite(body, kept) if whole in self.axes else body

    def registers(
        self, name: str, value: Expr, axes: Axes, reduced: Axes = (), writes: Access | None = None
    ) -> RegisterTile:
        choose = self.choose if name else Chooser({})
        held = choose_registers(choose, name, self.target, value, axes, reduced, writes)
        return RegisterTile(held.vector_axis, held.lanes) if self.in_fallback else held

    def join(self, to: Access, value: Expr, axes: Axes) -> bool:
        """Its stores then overlap the next register tile's arithmetic."""
        last = self.scopes[0][-1] if self.scopes[0] else None
        if not (isinstance(last, Stage) and last.kind and {*last.axes} == {*axes}):
            return False
        along, lanes = last.registers[:2]
        if not (along and along.extent % lanes == 0 and stride(to, along, lanes) == 1):
            return False
        if joins := len(ex.walk([value])) <= LIGHT and self.choose("joined", [True, False]):
            self.scopes[0].append(Stage(to, value, last.axes, last.registers, joins=True))
        return joins

    def pack_operands(self, name: str, value: Expr, axes: list[Axis], held: RegisterTile) -> Expr:
        """Copy out the parts of `value` that many points share, where the schedule says so."""
        numbers = iter(range(1, 1 << 30))

        def pack(x: Expr) -> Expr | None:
            uses, own = reuse(x, axes), self.local_axes(x)
            is_free = x.op in ("const", "index", "holds")
            if x in self.kept or is_free or not ex.axes_of(x) <= {*axes}:
                return self.kept.get(x)
            is_load = x.op == "load"
            if uses == 1 or volume(own) > LARGEST_COPY or x.dtype == dtypes.bool_:
                return None
            vector_axis = held.vector_axis if held.vector_axis in own else None
            awkward = is_load and vector_axis and stride(x.attr, vector_axis, held.lanes) != 1
            if is_load and (not own or (x.attr.buffer.scope == "local" and not awkward)):
                return x
            in_rows = is_load and vector_axis and not x.attr.buffer.panel and len(own) > 1
            costly = awkward or len(ex.walk([x])) > 3
            default = bool(costly or (uses >= WORTH_PACKING and (in_rows or not is_load)))
            label = f"{name} operand{next(numbers)}"
            if not self.choose(f"{label} packed", [default, not default]):
                return x
            return self.keep(x, held if vector_axis else None, label)

        return ex.rewrite(value, pack)
