"""Windows: expressions in which two axes occur only as one sum, such as `2 * row + tap`.

Such an expression has fewer distinct values than its axes have points. So a tile can compute each
value once, over its footprint: the tile's own positions and the halo around them.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.region import Region
from lumora.graph import index as ix
from lumora.graph.index import Index, NonlinearAtom, Var


class Footprint(NamedTuple):
    """An expression over new axes, each of which stands for one of `positions`."""

    value: Expr
    positions: dict[Var, Index]
    origins: dict[Axis, Axis]  # For each new axis, the parallel one along which its window slides.


@lru_cache(maxsize=1 << 12)
def footprint(x: Expr, parallel: tuple[Axis, ...], reduced: tuple[Axis, ...]) -> Footprint:
    """`x` with one axis for each pair of a `parallel` and a `reduced` one that it only adds."""
    found = Footprint(x, {}, {})
    for slide, tap in _pairs_in_one_index(x, parallel, reduced):
        if not (steps := common_steps(ex.walk([found.value]), slide, tap)):
            continue
        stride, dilation = steps
        extent = stride * (slide.extent - 1) + dilation * (tap.extent - 1) + 1
        both = Axis(f"{slide}{tap}", extent)
        # With gaps between the windows, the footprint would be more than they read.
        if 1 in steps and both.high + 1 <= ex.volume([slide, tap]):
            kept, dropped = (slide, tap) if stride == 1 else (tap, slide)
            found.positions[both] = stride * slide.index + dilation * tap.index
            found.origins[both] = slide
            found = found._replace(value=ex.substitute(found.value, {kept: both.index, dropped: 0}))
    return found


def _pairs_in_one_index(
    x: Expr, parallel: tuple[Axis, ...], reduced: tuple[Axis, ...]
) -> list[tuple[Axis, Axis]]:
    sets = {ix.free(i) for part in ex.walk([x]) for i in part.indices if len(ix.free(i)) > 1}
    return [(a, b) for a in parallel for b in reduced if any(a in s and b in s for s in sets)]


def common_steps(exprs: Iterable[Expr], first: Axis, second: Axis) -> tuple[int, int] | None:
    """The least `(m, n)`, if the axes occur only in multiples of `m * first + n * second`."""
    ratios = set()
    for index in (i for x in exprs for i in x.indices):
        sums = [index]
        for atom in ix.atoms(index):
            sums += [atom.left, atom.right] if isinstance(atom, NonlinearAtom) else []
        for terms in (dict(ix.parts(part)[0]) for part in sums):
            m, n = terms.get(first, 0), terms.get(second, 0)
            if m * n > 0:
                ratios.add((abs(m) // gcd(m, n), abs(n) // gcd(m, n)))
            elif m or n:
                return None
    return ratios.pop() if len(ratios) == 1 else None


def window_taps(region: Region) -> set[Axis]:
    """The reduced axes that some load slides along another one."""
    reduced = {axis for x in region.exprs if x.op in ex.REDUCTIONS for axis in x.attr}
    taps: set[Axis] = set()
    for position in (i for x in region.exprs if x.op == "load" for i in x.attr.at):
        terms = sorted(ix.parts(position)[0], key=lambda term: (abs(term[1]), term[0].high))
        for (inner, step), (outer, outer_step) in pairwise(terms):
            if abs(outer_step) < abs(step) * (inner.high + 1):
                taps |= reduced & {inner, outer}
    return taps


def has_windows(region: Region) -> bool:
    return bool(window_taps(region))
