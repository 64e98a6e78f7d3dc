"""Matching a stage against the table of tensor-core instructions."""

from collections.abc import Sequence
from typing import NamedTuple

from lumora.backends.gpu.hardware import THREADS, Gpu, Mma
from lumora.backends.gpu.layouts import MOST_HELD, Digit, Layout, covering, power_above
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.graph import dtypes

DEPTH = 16
PANEL = 64  # Elements in a row of swizzled memory.


class Factors(NamedTuple):
    """`sum over depth of left[rows, depth] * right[columns, depth]`, before they are widened."""

    left: Expr
    right: Expr
    rows: Axis
    columns: Axis
    depth: Axis


class Product(NamedTuple):
    mma: Mma
    factors: Factors
    layout: Layout


def narrow_factors(body: Expr) -> list[Expr]:
    """The two halves of one type whose float32 product `body` is, if it is one."""
    if body.op != "mul" or any(x.op != "cast" for x in body.args):
        return []
    left, right = (x.args[0] for x in body.args)
    return [left, right] if left.dtype == right.dtype and left.dtype in dtypes.HALVES else []


def is_computed_here(x: Expr) -> bool:
    return any(part.op == "load" and part.attr.buffer.scope == "local" for part in ex.walk([x]))


def factorise(body: Expr, axes: Sequence[Axis], reduced: Sequence[Axis]) -> Factors | None:
    """What the tile has computed goes on the left, where it can stay in registers."""
    factors = narrow_factors(body)
    if not factors or len(axes) != 2 or len(reduced) != 1 or reduced[0].high < 7:
        return None
    left, right = sorted(factors, key=lambda x: (not is_computed_here(x), axes[0] not in x.free))
    for rows, columns in (axes, axes[::-1]):
        if (ex.axes_of(left), ex.axes_of(right)) == ({rows, *reduced}, {columns, *reduced}):
            return Factors(left, right, rows, columns, reduced[0])
    return None


def choose_product(
    factors: Factors, gpu: Gpu, choose: Chooser, name: str, is_chained: bool
) -> Product | None:
    """An instruction, and how many warps go down the rows. The others go across the columns."""
    fitting: dict[str, Product] = {}
    for mma in (mma for mma in gpu.mmas if factors.left.dtype in mma.operands):
        warps, shaped = THREADS // gpu.warp, _wave_product if mma.row_digits else _product
        downs = [down for down in (8, 4, 2, 1) if mma.warps <= down <= warps]
        products = [(x, down) for down in downs if (x := shaped(mma, factors, down, gpu.warp))]
        for product, down in sorted(products, key=lambda pair: _effort(pair[0], is_chained)):
            fitting[f"{mma.name} {down}x{warps // down}"] = product
    return fitting.get(choose(f"{name} instruction", [*fitting, "none"]))


def _wave_product(mma: Mma, factors: Factors, down: int, warp: int) -> Product | None:
    _, _, rows, columns, depth = factors
    across = THREADS // warp // down
    tiles = -(-(columns.high + 1) // (16 * across))
    digits = {
        rows: covering([*(Digit(*x) for x in mma.row_digits), Digit(down, warp)], rows.high + 1),
        columns: covering([Digit(16, 1), Digit(tiles), Digit(across, warp * down)], 1),
        depth: covering([Digit(DEPTH)], depth.high + 1),
    }
    layout = Layout(digits)
    return Product(mma, factors, layout) if layout.held([rows, columns]) <= MOST_HELD else None


def _product(mma: Mma, factors: Factors, down: int, warp: int) -> Product | None:
    _, _, rows, columns, depth = factors
    across = THREADS // warp // down
    width = -(-(columns.high + 1) // (16 * across)) * 16
    if mma.warps > 1:
        width = max(power_above(width), PANEL if across > 1 else 16)
    # Of a warp's 16 x 8 tile, thread t has a pair of columns, t % 4, in rows t // 4 and t // 4 + 8.
    pairs = [Digit(2), Digit(4, 1)]
    digits = {
        rows: covering([Digit(8, 4), Digit(2), Digit(down, warp)], rows.high + 1),
        columns: covering([*pairs, Digit(width // 8), Digit(across, warp * down)], 1),
        depth: covering([*pairs, Digit(2)], depth.high + 1),
    }
    layout = Layout(digits, columns, 2)
    is_mostly_padding = mma.warps > 1 and layout.span(rows) > 2 * (rows.high + 1)
    if width > mma.most_columns or layout.held([rows, columns]) > MOST_HELD or is_mostly_padding:
        return None
    return Product(mma, factors, layout)


def _effort(product: Product, is_chained: bool) -> tuple[int, int]:
    """The least padding first, and then the fewest loads.

    But results pass to another product in registers only if each warp has whole rows.
    """
    mma, (_, _, rows, columns, _), layout = product
    loads = 2 * layout.held([rows]) + layout.held([columns])
    return layout.held([rows, columns]), 0 if is_chained or mma.warps > 1 else loads
