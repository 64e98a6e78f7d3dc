"""Instruction selection on a GPU: the legal ways to run a sum of products on tensor cores."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from lumora.backends.gpu.hardware import MAX_VALUES_PER_THREAD, Gpu, Mma
from lumora.backends.gpu.layouts import Digit, ThreadLayout, covering, power_below
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.tiles import Stage, Step, loads
from lumora.graph import dtypes

MMA_SIZE = 16  # The depth of one instruction, and the rows of each of its warps.
SWIZZLE_WIDTH = 64  # Half floats in a row of swizzled shared memory, which has 128 bytes.


class MatmulOperands(NamedTuple):
    """`sum over depth of left[rows, depth] * right[columns, depth]`, before they are widened."""

    left: Expr
    right: Expr
    rows: Axis
    columns: Axis
    depth: Axis


class TensorCoreMatmul(NamedTuple):
    mma: Mma
    operands: MatmulOperands
    layout: ThreadLayout
    warps: tuple[int, int]  # Down the rows, and across the columns.


def half_factors(body: Expr) -> list[Expr]:
    """The two factors, if `body` is the float32 product of two values of one 16-bit float type."""
    if body.op != "mul" or any(x.op != "cast" for x in body.args):
        return []
    left, right = (x.args[0] for x in body.args)
    return [left, right] if left.dtype == right.dtype and left.dtype in dtypes.HALVES else []


def is_computed_in_tile(x: Expr) -> bool:
    return any(load.attr.buffer.scope == "local" for load in loads(x))


def legal_matmuls(
    body: Expr, axes: Axes, reduced: Axes, gpu: Gpu, threads: int
) -> Iterator[TensorCoreMatmul]:
    """Each instruction that can sum `body`, with each arrangement of warps, the tallest first."""
    factors = half_factors(body)
    if not factors or len(axes) != 2 or len(reduced) != 1:
        return
    # What the tile has computed goes on the left, where it can stay in registers.
    left, right = sorted(factors, key=lambda x: (not is_computed_in_tile(x), axes[0] not in x.free))
    rows, columns = axes if axes[0] in left.free else axes[::-1]
    if (ex.axes_of(left), ex.axes_of(right)) != ({rows, *reduced}, {columns, *reduced}):
        return
    operands, warps = MatmulOperands(left, right, rows, columns, reduced[0]), threads // gpu.warp
    for mma in (mma for mma in gpu.mmas if left.dtype in mma.operands):
        for down in (n for n in (8, 4, 2, 1) if mma.warps <= n <= warps):
            layout = _layout(mma, operands, down, warps // down, gpu.warp)
            totals, width = layout.per_thread(axes), layout.span(columns) // (warps // down)
            if totals <= MAX_VALUES_PER_THREAD and (mma.row_digits or width <= mma.max_columns):
                yield TensorCoreMatmul(mma, operands, layout, (down, warps // down))


def products_last(
    steps: tuple[Step, ...], matmuls: Mapping[str, TensorCoreMatmul]
) -> tuple[Step, ...]:
    """Moves a stage ahead of the product before it, if it too reads that product's left operand.

    The operand's registers are then free while the product runs.
    """
    ordered: list[Step] = []
    for step in steps:
        if not isinstance(step, Stage):
            ordered.append(replace(step, body=products_last(step.body, matmuls)))
            continue
        last = ordered[-1] if ordered else None
        if isinstance(last, Stage) and last.name in matmuls and step.name not in matmuls:
            own, theirs = ({x.buffer for x in stage.accesses} for stage in (step, last))
            left = {x.attr.buffer for x in loads(matmuls[last.name].operands.left)}
            if own & left and last.target.buffer not in own and step.target.buffer not in theirs:
                ordered.insert(-1, step)
                continue
        ordered.append(step)
    return tuple(ordered)


def _layout(mma: Mma, operands: MatmulOperands, down: int, across: int, warp: int) -> ThreadLayout:
    """Where the instruction keeps its totals, with `down` x `across` warps."""
    _, _, rows, columns, depth = operands
    width = -(-(columns.high + 1) // (MMA_SIZE * across)) * MMA_SIZE  # The columns of one warp.
    if mma.warps > 1:  # A warpgroup's width is a power of two, and whole panels if `across` > 1.
        width = max(power_below(2 * width - 1), SWIZZLE_WIDTH if across > 1 else MMA_SIZE)
    if mma.row_digits:  # Thread t has part of column t % 16.
        row_digits, depth_digits = [Digit(*x) for x in mma.row_digits], [Digit(MMA_SIZE)]
        column_digits = [Digit(MMA_SIZE, 1), Digit(width // MMA_SIZE)]
    else:  # Of a warp's 16 x 8 tile, thread t has column pair t % 4 in rows t // 4 and t // 4 + 8.
        row_digits, depth_digits = [Digit(8, 4), Digit(2)], [Digit(2), Digit(4, 1), Digit(2)]
        column_digits = [Digit(2), Digit(4, 1), Digit(width // 8)]
    digits = {
        rows: covering([*row_digits, Digit(down, warp)], rows.high + 1),
        columns: covering([*column_digits, Digit(across, warp * down)]),
        depth: covering(depth_digits, depth.high + 1),
    }
    return ThreadLayout(digits) if mma.row_digits else ThreadLayout(digits, columns, lanes=2)
