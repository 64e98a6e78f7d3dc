"""Matrix instructions whose operands each thread loads for itself, as AMD's have them."""

from lumora.backends.gpu.layouts import Digit, thread_digit
from lumora.backends.gpu.points import Point
from lumora.backends.gpu.tensor_cores import DEPTH, Product
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Buffer, Expr
from lumora.compiler.ir.loops import Call, Place, Reg
from lumora.compiler.ir.tiles import Stage
from lumora.compiler.lowering.emitter import lane_var
from lumora.graph.index import Index, Var


def emit_wave_product(start: Point, product: Product, stage: Stage, totals: Buffer) -> None:
    """Each wave goes through its tiles of 16 x 16 totals. A thread has part of a column."""
    out, (mma, (left, right, rows, columns, depth), layout) = start.out, product
    wave, held, height = start.program.warp, layout.held([columns]), layout.held([rows])
    own_rows = 16 * 16 // wave
    stacked, steps = height // own_rows, layout.span(depth) // DEPTH
    down, across = layout.span(rows) // (16 * stacked), layout.span(columns) // (16 * held)
    row_step, column_step = (held, 1) if stage.axes[0] == rows else (1, height)

    def fragment(operand: Expr, axis: Axis, tile: Index, step: Index) -> Reg:
        first = thread_digit(Digit(DEPTH // mma.fragment, 16)) * mma.fragment
        at: dict[Var, Index] = {axis: 16 * tile + thread_digit(Digit(16, 1))}
        at[depth] = step * DEPTH + first + lane_var(mma.fragment).index
        access = start.access(ex.substitute(ex.load(operand.attr), at).attr)
        return out.value(ex.load(access), mma.fragment)

    with out.loop(steps, steps) as step, out.loop(stacked, stacked) as row:
        a = fragment(left, rows, row * down + thread_digit(Digit(down, wave)), step)
        with out.loop(held, held) as column:
            tile = column + held * thread_digit(Digit(across, wave * down))
            place = Place(totals, own_rows * row * row_step + column * column_step)
            args = place, a, fragment(right, columns, tile, step)
            out.body.append(Call(mma.name, args, (right.dtype, row_step)))
