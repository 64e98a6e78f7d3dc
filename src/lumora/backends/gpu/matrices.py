"""A stage on tensor cores."""

from lumora.backends.gpu.hardware import WARP, WARPS
from lumora.backends.gpu.layouts import Digit, thread_digit
from lumora.backends.gpu.points import Point, only_if
from lumora.backends.gpu.tensor_cores import DEPTH, PANEL, Product
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Buffer, Expr
from lumora.compiler.ir.loops import Call, Place, Reg
from lumora.compiler.ir.tiles import Stage
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

# A thread names one row of one of the four 8 x 8 matrices that its warp loads.
_ROW, _FIRST, _SECOND = (thread_digit(d) for d in (Digit(8, 1), Digit(2, 8), Digit(2, 16)))


def emit_product(
    start: Point, product: Product, stage: Stage, totals: Buffer, is_fresh: bool, lags: bool
) -> None:
    """`is_fresh` totals start from zero. If it `lags`, a group's product runs on past the stage."""
    tile = _Tile(start, product, stage, totals)
    if product.mma.warps == 1:
        tile.by_warps()
    else:
        tile.by_groups(is_fresh, lags)


class _Tile:
    def __init__(self, start: Point, product: Product, stage: Stage, totals: Buffer) -> None:
        self.start, self.out, self.totals = start, start.out, totals
        self.mma, self.factors, layout = product
        left, _, rows, columns, depth = self.factors
        self.steps, self.stacked = layout.span(depth) // DEPTH, layout.held([rows]) // 2
        self.down, self.width = layout.span(rows) // (16 * self.stacked), 4 * layout.held([columns])
        self.warp_row = thread_digit(Digit(self.down, WARP)) * 16
        self.warp_column = thread_digit(Digit(WARPS // self.down, WARP * self.down)) * self.width
        rows_first = stage.axes[0] == rows
        self.strides = (self.width // 4, 1) if rows_first else (1, 2 * self.stacked)
        self.is_left_shared = left.op == "load" and left.attr.buffer in start.program.padded
        name = f"fragments{next(self.out.numbers)}"
        self.fragments = Buffer(name, dtypes.uint32, (self.steps, self.stacked, 4), "register")

    def total(self, stacked: Index, column: Index) -> Place:
        return Place(self.totals, 2 * stacked * self.strides[0] + column * self.strides[1])

    def fragment(self, step: Index, stacked: Index) -> Place:
        return Place(self.fragments, self.fragments.offset((step, stacked, 0)))

    def is_transposed(self, operand: Expr) -> bool:
        return self.factors.depth not in ix.free(operand.attr.at[-1])

    def element(self, operand: Expr, axis: Axis, position: Index, depth: Index) -> Place:
        at: dict[Var, Index] = {axis: position, self.factors.depth: depth}
        buffer, where, _ = self.start.access(ex.substitute(ex.load(operand.attr), at).attr)
        return Place(buffer, buffer.offset(where))

    def matrices(self, operand: Expr, axis: Axis, position: Index, depth: Index) -> Reg:
        """Four 8 x 8 matrices, of which this thread names the one at `position` and `depth`."""
        is_transposed = self.is_transposed(operand)
        at = (position, depth + _ROW) if is_transposed else (position + _ROW, depth)
        op = "matrices_transposed" if is_transposed else "matrices"
        return self.out.define(op, dtypes.uint32, 4, attr=self.element(operand, axis, *at))

    def fill_fragments(self, step: Index) -> None:
        out, (left, _, rows, _, depth) = self.out, self.factors
        with out.loop(self.stacked, self.stacked) as stacked:
            if self.is_left_shared:
                row = stacked * 16 * self.down + self.warp_row + 8 * _FIRST
                found = self.matrices(left, rows, row, step * DEPTH + 8 * _SECOND)
                out.write(Access(self.fragments, (step, stacked, Var("lane", 0, 3).index)), found)
                return
            is_rounded = left.op == "cast"
            wide = left.args[0] if is_rounded else ex.compute("cast", left, dtype=dtypes.float32)
            zero = ex.const(0, dtypes.float32)
            with out.loop(2, 2) as far, out.loop(2, 2) as low:
                to = Access(self.fragments, (step, stacked, 2 * far + low))
                out.write(to, out.value(ex.const(0, dtypes.uint32), 1))
                with only_if(out, self.start.is_not_empty([depth])):
                    turns = [
                        {rows: 2 * stacked + low, depth: 4 * step + 2 * far + i} for i in (0, 1)
                    ]
                    points = [self.start.with_turns(dict(turn.items())) for turn in turns]
                    pair = [
                        ex.compute("select", p.inside([depth]), p.expr(wide), zero) for p in points
                    ]
                    values = [out.value(x, 1) for x in pair]
                    out.write(to, out.define("pair", dtypes.uint32, 1, *values, attr=left.dtype))

    def by_warps(self) -> None:
        out, (_, right, _, columns, _) = self.out, self.factors
        with out.loop(self.steps, self.steps) as step:
            self.fill_fragments(step)
            with out.loop(self.width // 16, self.width // 16) as turn:
                column = self.warp_column + 16 * turn + 8 * _SECOND
                found = self.matrices(right, columns, column, step * DEPTH + 8 * _FIRST)
                with out.loop(self.stacked, self.stacked) as stacked:
                    args = self.total(stacked, 4 * turn), self.fragment(step, stacked), found
                    out.body.append(Call(self.mma.name, args, (right.dtype, *self.strides)))

    def by_groups(self, is_fresh: bool, lags: bool) -> None:
        out, (left, right, rows, columns, _) = self.out, self.factors
        if not self.is_left_shared:
            with out.loop(self.steps, self.steps) as step:
                self.fill_fragments(step)
            settle(self.start, self.fragments)
        if not (is_fresh or lags):
            settle(self.start, self.totals)
        out.body.append(Call("begin_products"))
        group_row = thread_digit(Digit(self.down // self.mma.warps, WARP * self.mma.warps)) * 64
        for step in range(self.steps):
            for stacked in range(self.stacked):
                row = stacked * 16 * self.down + group_row
                is_shared = self.is_left_shared
                a = (
                    self.element(left, rows, row, step * DEPTH)
                    if is_shared
                    else self.fragment(step, stacked)
                )
                b = self.element(right, columns, self.warp_column, step * DEPTH)
                sizes = self.width, *self.strides, is_fresh and not step
                panels = self.panel_bytes(left) if is_shared else 0, self.panel_bytes(right)
                args = self.total(stacked, 0), a, b
                out.body.append(Call(self.mma.name, args, (right.dtype, *sizes, *panels)))
        out.body += [Call("commit_products"), Call("await_products", (), (lags,))]
        if not lags:
            settle(self.start, self.totals)

    def panel_bytes(self, operand: Expr) -> int:
        """From one panel to the next if they cut the rows or columns; 0 if they cut the depth."""
        home = self.start.program.homes[operand.attr.buffer]
        return 2 * PANEL * ix.high(ix.count(home.shape[:-1])) * self.is_transposed(operand)


def settle(start: Point, registers: Buffer) -> None:
    """Keeps the device's compiler from moving their uses into a product that is still running."""
    count = ix.high(ix.count(registers.shape))
    start.out.body.append(Call("settle", (Place(registers, 0),), (count,)))
