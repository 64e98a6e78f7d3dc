"""How large a tile is along each axis, and a block along a reduced one."""

from lumora.graph import index as ix
from lumora.kernel.registers import span
from lumora.kernel.schedule import Chooser, Target
from lumora.rewrite import expr as ex
from lumora.rewrite.expr import Axis, Region
from lumora.rewrite.regions import LONGEST_RUN

TILE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096, 16384)
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, LONGEST_RUN)
TILE_WORK = 16384  # Points that repay the cost of starting a tile.


def tile_sizes(region: Region, choose: Chooser, target: Target) -> dict[Axis, int]:
    """By default a tile spans the axes along which it can share work, and little else."""
    reductions = [x for x in region.exprs if x.op in ex.REDUCTIONS]
    operands = [x for x in ex.walk(x.args[0] for x in reductions) if x.op == "load"]
    points = max((span({*ex.axes_of(x), *x.attr}) for x in reductions), default=1)
    room = max(TILE_WORK * span(region.axes) // max(points, span(region.axes)), 1)
    sizes = {}
    for axis in reversed(region.axes):
        whole = axis.high + 1
        if any(axis not in x.free for x in reductions):
            wanted = whole
        elif any(axis not in x.free and x.attr.buffer.nbytes > 4096 for x in operands):
            wanted = 96 if whole > 128 else whole
        else:
            in_panels = any(x.attr.buffer.panel and axis in x.free for x in operands)
            least = 4 * target.panel if in_panels and axis == region.axes[-1] else 1
            wanted = max(size for size in TILE_SIZES if size <= max(room, least))
        pieces = (n * target.workers * target.panel for n in (1, 2, 4))
        shares = [-(-whole // piece) * target.panel for piece in pieces]
        largest = max(TILE_SIZES[-1], wanted) if reductions else whole
        options = [min(size, whole, largest) for size in (wanted, *TILE_SIZES, *shares, whole)]
        if axis in region.serial:
            options = [whole]
        elif any(axis in ix.free(x.attr[0].extent) for x in reductions):
            options = [1]
        sizes[axis] = choose(f"tile {axis}", options)
        room = max(room // sizes[axis], 1)
    return {axis: sizes[axis] for axis in region.axes}


def block_sizes(axis: Axis, inner: int, wanted: int) -> list[int]:
    """Sizes for a block whose every step covers `inner` terms; first, that for `wanted` terms."""
    whole, sizes = axis.high + 1, []
    for terms in (wanted, *BLOCK_SIZES):
        most = min(max(terms // inner, 1), whole)
        even = (size for size in range(most, most // 2, -1) if axis.extent == whole // size * size)
        sizes.append(next(even, most))
    return sizes
