"""A CPU's first guess at a tile's shape, from counts that need no tile program.

It shares the tiles evenly among workers, and keeps down what neighbouring tiles both load or
compute. The cost model, which is more precise but a hundred times slower, then refines it.
"""

from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from lumora.backends.cpu import tuning
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import reuse, stride
from lumora.compiler.ir.windows import footprint
from lumora.compiler.target import Target
from lumora.graph import index as ix


class _Term(NamedTuple):
    """A load or a reduction. A tile of size `n` on axis `i` covers `step * n + halo` points."""

    nanoseconds: float  # For each point.
    points: int  # For each point that a tile covers, such as the terms of a sum.
    sides: tuple[tuple[int, int, int], ...]  # (i, step, halo)
    contiguous: tuple[int, ...] = ()  # The axes that run through memory, the innermost first.
    kept_bytes: float = 0  # For each of its results, if those stay in the cache during the tile.


def size_options(axis: Axis, target: Target) -> list[int]:
    """Sizes that cut the axis into nearly equal parts, and round ones that leave little over."""
    length, panel = axis.high + 1, target.panel
    shares = [-(-length // parts) for parts in tuning.TILE_COUNTS]
    whole_panels = [-(-n // panel) * panel for n in shares if n > panel]
    sizes = {min(n, length) for n in (*tuning.TILE_SIZES, *shares, *whole_panels)}
    return sorted(n for n in sizes if -length % n <= tuning.MAX_UNEVEN_SHARE * length)


@lru_cache(maxsize=1 << 8)
def gathered_width(region: Region, target: Target) -> int | None:
    """For products of blocks of rows with gathered weights: the widest tile that keeps them in L2.

    Neighbouring blocks often gather the same weights, which the cost model cannot see.
    """
    if len(region.axes) < 2:
        return None
    loads = (x for x in region.exprs if x.op == "load" and x.attr.buffer.panel)
    gathered = [x for x in loads if ex.loaded_values(x.attr.at) and region.axes[-1] in x.free]
    column_bytes = sum(
        x.dtype.itemsize * ex.volume(ex.axes_of(x) - {*region.axes})
        for x in gathered
        if reuse(x, region.axes) > 1
    )
    if not column_bytes:
        return None
    pair = 2 * target.panel  # The widest register tile that has several rows.
    return max(int(tuning.TILE_L2_SHARE * target.far_cache) // column_bytes // pair, 1) * pair


@lru_cache(maxsize=1 << 8)
def balanced_shape(region: Region, target: Target) -> dict[Axis, int]:
    lengths, terms = [axis.high + 1 for axis in region.axes], _terms(region, target)
    # Vectors will run along one of these, so tiles take whole panels of them.
    loads = [x for x in region.exprs if x.op == "load"]
    wide = {a for a in region.axes for x in loads if a in x.free and stride(x.attr, a) == 1}
    options = [
        [n for n in size_options(a, target) if a not in wide or n > a.high or n % target.panel == 0]
        for a in region.axes
    ]

    def cost(sizes: list[int]) -> float:
        per_tile, kept = tuning.TILE_NANOSECONDS, 0.0
        for term in terms:
            results: float = prod(step * sizes[i] + halo for i, step, halo in term.sides)
            run = 1
            for i in term.contiguous:
                run *= sizes[i]
                if sizes[i] < lengths[i]:
                    results *= 1 + tuning.RUN_START_ELEMENTS / run
                    break
            per_tile += term.nanoseconds * term.points * results
            kept += term.kept_bytes * results
        tiles = prod(-(-length // size) for length, size in zip(lengths, sizes, strict=True))
        ragged = prod(-(-n // size) * size / n for n, size in zip(lengths, sizes, strict=True))
        rounds = -(-tiles // target.workers) + tuning.STRAGGLER_TILES
        crowding = max(kept / (tuning.TILE_L2_SHARE * target.far_cache), 1)
        return per_tile * rounds * crowding**0.5 / ragged**0.5

    def descend(sizes: list[int]) -> list[int]:
        best, before = cost(sizes), inf
        while best < before:
            before = best
            for i, own in enumerate(options):
                for other in ([*sizes[:i], n, *sizes[i + 1 :]] for n in own):
                    if (new := cost(other)) < best:
                        sizes, best = other, new
        return sizes

    shape = min(descend(lengths), descend([own[0] for own in options]), key=cost)
    return dict(zip(region.axes, shape, strict=True))


def _terms(region: Region, target: Target) -> list[_Term]:
    totals = ex.reductions(region.values)
    reduced = tuple(dict.fromkeys(axis for total in totals for axis in total.attr))
    lanes, terms = target.vector_bytes // 4, []

    def term(x: Expr, nanoseconds: float, own: tuple[Axis, ...] = ()) -> _Term:
        windows = footprint(x, region.axes, tuple(a for a in reduced if a not in own))
        sides, others = [], ex.axes_of(windows.value) | {*own}
        for both, slide in windows.origins.items():
            step = dict(ix.parts(windows.positions[both])[0]).get(slide, 1)
            sides.append((region.axes.index(slide), step, both.high + 1 - step * (slide.high + 1)))
        sides += [(i, 1, 0) for i, axis in enumerate(region.axes) if axis in others]
        return _Term(nanoseconds, ex.volume(others - {*region.axes, *windows.origins}), (*sides,))

    for total in totals:
        operations = len(ex.walk(total.args, into=lambda x: x.op not in ex.REDUCTIONS))
        work = term(total, tuning.OPERATION_NANOSECONDS * operations / lanes, total.attr)
        terms.append(work._replace(kept_bytes=4 * work.points / ex.volume(total.attr)))
    for x in (x for x in region.exprs if x.op == "load"):
        is_resident = x.attr.buffer.nbytes <= tuning.TILE_L2_SHARE * target.far_cache
        per_byte = tuning.NEAR_BYTE_NANOSECONDS if is_resident else tuning.FAR_BYTE_NANOSECONDS
        moved = term(x, per_byte * x.dtype.itemsize)
        steps = {i: stride(x.attr, a) for i, a in enumerate(region.axes) if a in x.free}
        order = sorted(steps, key=lambda i: abs(steps[i] or 1))
        is_inner = bool(order) and abs(steps[order[0]] or 1) < lanes and not x.attr.buffer.panel
        # What is read again during a tile should stay in the cache, a block at a time.
        is_reread = bool(totals) and x.attr not in region.targets and not x.attr.buffer.panel
        kept = x.dtype.itemsize * min(moved.points, tuning.KEPT_TERMS) if is_reread else 0
        terms.append(moved._replace(contiguous=(*order,) if is_inner else (), kept_bytes=kept))
    terms.append(
        _Term(
            tuning.OPERATION_NANOSECONDS / lanes,
            1,
            tuple((i, 1, 0) for i in range(len(region.axes))),
        )
    )
    return terms
