"""Lowers a matrix product to tensor-core instructions: `mma.sync`, `wgmma`, or AMD's.

A warp's totals are a stack of bands, each of 16 rows. The depth is covered in steps of 16. A
fragment is the part of an operand that one thread holds for one instruction.
"""

from lumora.backends.gpu import hardware, points
from lumora.backends.gpu.layouts import thread_digit
from lumora.backends.gpu.tensor_cores import MMA_SIZE, SWIZZLE_WIDTH, TensorCoreMatmul
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.loops import Place, Reg
from lumora.compiler.ir.tiles import Stage, access_at, lane_var
from lumora.compiler.lowering.emitter import Emitter
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index

# `ldmatrix` loads four 8 x 8 matrices, arranged 2 x 2. Each thread addresses one row of one.
_ROW, _FIRST, _SECOND = thread_digit(8, 1), 8 * thread_digit(2, 8), 8 * thread_digit(2, 16)


def fence_registers(out: Emitter, *buffers: Buffer) -> None:
    """Stops the device's compiler from moving uses of `buffers` into a running product."""
    for buffer in buffers:
        out.call("settle", ix.high(ix.count(buffer.shape)), args=(Place(buffer, 0),))


class MatmulLowering:
    """Emits the instructions that add one block's product to the registers of `totals`."""

    def __init__(
        self, start: points.ThreadPoint, matmul: TensorCoreMatmul, stage: Stage, totals: Buffer
    ) -> None:
        self.start, self.out, self.totals, self.name = start, start.out, totals, stage.name
        self.mma, (left, *_), layout, (self.down, across) = matmul
        self.left, self.right, self.rows, self.columns, self.depth = matmul.operands
        self.steps = layout.span(self.depth) // MMA_SIZE
        self.bands = layout.span(self.rows) // (MMA_SIZE * self.down)
        self.width = layout.span(self.columns) // across  # The columns of one warp.
        self.warp_row = thread_digit(self.down, start.program.warp) * MMA_SIZE
        self.warp_column = thread_digit(across, start.program.warp * self.down) * self.width
        height, width = layout.per_thread([self.rows]), layout.per_thread([self.columns])
        self.band_height = height // self.bands  # The rows that a thread has of each band.
        self.strides = (width, 1) if stage.axes[0] == self.rows else (1, height)  # In `totals`.
        self.is_left_shared = left.op == "load" and left.attr.buffer in start.program.padded

    def emit(self, from_zero: bool, overlaps: bool) -> None:
        """For a warpgroup, `from_zero` clears the totals, and `overlaps` leaves it running."""
        if self.mma.row_digits:
            self._by_wavefronts()
            return
        name, shape = f"fragments{next(self.out.numbers)}", (self.steps, self.bands, 4)
        self.fragments = Buffer(name, dtypes.uint32, shape, "register")  # Of the left operand.
        if self.mma.warps == 1:
            self._by_warps()
        else:
            self._by_groups(from_zero, overlaps)

    def _by_wavefronts(self) -> None:
        """Each thread loads its own fragments, and has part of one column of each 16 x 16 tile."""
        out, lanes = self.out, self.mma.fragment

        def fragment(operand: Expr, axis: Axis, first: Index, step: Index) -> Reg:
            depth = step * MMA_SIZE + thread_digit(MMA_SIZE // lanes, MMA_SIZE) * lanes
            position = first + thread_digit(MMA_SIZE, 1)
            access = self._element(operand, axis, position, depth + lane_var(lanes).index)
            return out.value(ex.load(access), lanes)

        with out.unrolled(self.steps) as step, out.unrolled(self.bands) as band:
            a = fragment(self.left, self.rows, self._band_row(band) + self.warp_row, step)
            with out.unrolled(self.width // MMA_SIZE) as i:
                b = fragment(self.right, self.columns, self.warp_column + MMA_SIZE * i, step)
                args = self._total(band, i), a, b
                out.call(self.mma.name, self.right.dtype, self.strides[0], args=args)

    def _by_warps(self) -> None:
        out = self.out
        with out.unrolled(self.steps) as step:
            self._fill_fragments(step)
            with out.unrolled(self.width // MMA_SIZE) as i:
                column = self.warp_column + MMA_SIZE * i + _SECOND
                b = self._load_matrices(self.right, self.columns, column, step * MMA_SIZE + _FIRST)
                with out.unrolled(self.bands) as band:
                    args = self._total(band, 4 * i), self._fragment(step, band), b
                    out.call(self.mma.name, self.right.dtype, *self.strides, args=args)

    def _by_groups(self, from_zero: bool, overlaps: bool) -> None:
        out, left, right, warps = self.out, self.left, self.right, self.mma.warps
        if not self.is_left_shared:
            with out.unrolled(self.steps) as step:
                self._fill_fragments(step)
            fence_registers(out, self.fragments)
        if not (from_zero or overlaps):
            fence_registers(out, self.totals)
        turns = self.start.program.ping_pong
        if turns and self.name == turns.until:
            out.call("pass_turn")
        out.call("begin_products")
        group_row = thread_digit(self.down // warps, hardware.WARP * warps) * MMA_SIZE * warps
        panels = self._panel_bytes(left) if self.is_left_shared else 0, self._panel_bytes(right)
        for step in range(self.steps):
            b = self._address(right, self.columns, self.warp_column, step * MMA_SIZE)
            constants = right.dtype, self.width, *self.strides, from_zero and step == 0, *panels
            for band in range(self.bands):
                a = self._fragment(step, band)
                if self.is_left_shared:
                    row = self._band_row(band) + group_row
                    a = self._address(left, self.rows, row, step * MMA_SIZE)
                out.call(self.mma.name, *constants, args=(self._total(band, 0), a, b))
        out.call("commit_products")
        out.call("await_products", overlaps)
        if turns and self.name == turns.after:
            out.call("take_turn")
        if not overlaps:
            fence_registers(out, self.totals)

    def _fill_fragments(self, step: Index) -> None:
        """Loads the left operand's fragments from shared memory, or packs them from registers."""
        out, left = self.out, self.left
        with out.unrolled(self.bands) as band:
            if self.is_left_shared:
                row = self._band_row(band) + self.warp_row + _FIRST
                found = self._load_matrices(left, self.rows, row, step * MMA_SIZE + _SECOND)
                out.write(Access(self.fragments, (step, band, lane_var(4).index)), found)
                return

            with out.unrolled(2) as half, out.unrolled(2) as row:
                to = Access(self.fragments, (step, band, 2 * half + row))
                out.write(to, out.value(ex.const(0, dtypes.uint32), 1))
                with points.only_if(out, self.start.is_not_empty([self.depth])):
                    first = 4 * step + 2 * half
                    pair = [self._left_value(2 * band + row, first + i) for i in (0, 1)]
                    out.write(to, out.define("pair", dtypes.uint32, 1, *pair, attr=left.dtype))

    def _left_value(self, row: Index, depth: Index) -> Reg:
        """The left operand in float32 at one of the thread's points, or zero past its end."""
        point, left = self.start.moved({self.rows: row, self.depth: depth}), self.left
        # Packing a pair rounds it, so a cast to half precision need not come first.
        wide = left.args[0] if left.op == "cast" else ex.compute("cast", left, dtype=dtypes.float32)
        args = point.in_bounds([self.depth]), point.expr(wide), ex.const(0, dtypes.float32)
        return self.out.value(ex.compute("select", *args), 1)

    def _band_row(self, band: Index) -> Index:
        return band * MMA_SIZE * self.down

    def _total(self, band: Index, column: Index) -> Place:
        row_stride, column_stride = self.strides
        return Place(self.totals, band * self.band_height * row_stride + column * column_stride)

    def _fragment(self, step: Index, band: Index) -> Place:
        return Place(self.fragments, self.fragments.offset((step, band, 0)))

    def _element(self, operand: Expr, axis: Axis, position: Index, depth: Index) -> Access:
        return self.start.access(access_at(operand.attr, {axis: position, self.depth: depth}))

    def _address(self, operand: Expr, axis: Axis, position: Index, depth: Index) -> Place:
        buffer, at, _ = self._element(operand, axis, position, depth)
        return Place(buffer, buffer.offset(at))

    def _is_transposed(self, operand: Expr) -> bool:
        return self.depth not in ix.free(operand.attr.at[-1])

    def _load_matrices(self, operand: Expr, axis: Axis, position: Index, depth: Index) -> Reg:
        """An `ldmatrix`, in which this thread addresses the matrix at `position` and `depth`."""
        if self._is_transposed(operand):
            op, at = "matrices_transposed", (position, depth + _ROW)
        else:
            op, at = "matrices", (position + _ROW, depth)
        return self.out.define(op, dtypes.uint32, 4, attr=self._address(operand, axis, *at))

    def _panel_bytes(self, operand: Expr) -> int:
        """The stride between swizzled panels, or 0 if it is the depth that the panels split."""
        rows = ix.high(ix.count(self.start.program.stored(operand.attr.buffer).shape[:-1]))
        return 2 * SWIZZLE_WIDTH * rows if self._is_transposed(operand) else 0
