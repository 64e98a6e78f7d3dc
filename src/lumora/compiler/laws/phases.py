"""Law: a term that is provably zero or repeated is not computed. This file has the periodic ones.

An upsampling repeats each element, and a transposed or a dilated convolution that is written out
stuffs zeros between them. Either divides an index by a constant. With `n = period * q + phase`,
what is zero and what is repeated is fixed for each phase. Then:

- Work on repeated elements is done once, and its result is repeated.
- Taps of a window that are always zero are left out.
- A window over such an array becomes a shorter one over the original, with a filter for each phase.
"""

from math import gcd
from typing import NamedTuple

import numpy as np

from lumora.compiler.constants.analysis import SMALL_ELEMENTS
from lumora.compiler.constants.derived import DerivedWeight, is_host_weight
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.assumptions import fold_zeros
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.facts import GraphFacts, is_float_sum, size_of, under_views
from lumora.compiler.laws.rewrite import Chunked, Offer, Rewrite
from lumora.compiler.laws.site import Site
from lumora.compiler.laws.windows import Slide, find_slides
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.index import Index, NonlinearAtom
from lumora.graph.node import ELEMENTWISE, Node

MAX_PERIOD = 32  # Each phase is analysed separately, so this bounds compile time.
# A derived weight has to be computed before its zeros can be seen, which is slow for a large one.
MAX_INSPECTED_ELEMENTS = 64 * SMALL_ELEMENTS


def is_candidate(node: Node, facts: GraphFacts) -> bool:
    if not is_float_sum(node) or node.inputs[0] not in facts.windowed:
        return node.op in (*ELEMENTWISE, "reduce") and node in facts.stretched
    factors = [under_views(x) for x in (node.inputs[0], *node.inputs[0].inputs)]
    return any(x in facts.stretched or _may_have_zero_taps(x) for x in factors)


def offer(site: Site) -> Offer | None:
    is_window = site.node.op == "reduce" and site.node.inputs[0] in site.facts.windowed
    return _shorter_windows(site) if is_window else _repeated_result(site)


def _expanded(site: Site, x: Expr) -> Expr:
    """`x` in terms of what was stretched."""
    facts = site.facts

    def is_wanted(load: Expr) -> bool:
        node = site.node_of(load)
        is_interleaving = node.op in ("pad", "select") and len(_divided(load)) > 0
        return node in facts.stretched or node in facts.positional or is_interleaving

    return site.expand(x, is_wanted)


def _divided(x: Expr) -> list[NonlinearAtom]:
    atoms = (atom for part in ex.walk([x]) for i in part.indices for atom in ix.atoms(i))
    return [a for a in atoms if isinstance(a, NonlinearAtom) and a.op in ("//", "%")]


def _period(x: Expr, axis: Axis) -> int:
    """What `x` divides `axis` by, or 1."""
    found = {atom.right for atom in _divided(x) if axis in atom.free}
    period = found.pop() if len(found) == 1 else 1
    return period if isinstance(period, int) and period <= MAX_PERIOD else 1


def _at(x: Expr, axis: Axis, position: Index) -> Expr:
    return notation.with_reduced_conditions(fold_zeros(ex.substitute(x, {axis: position})))


def _repeated_result(site: Site) -> Offer | None:
    written = value = _expanded(site, site.value)
    chunked = {}
    for axis in site.axes:
        period = _period(value, axis)
        length, remainder = ix.divide(axis.extent, period)
        coarse = Axis(f"{axis}c", length)
        phases = {_at(value, axis, period * coarse.index + phase) for phase in range(period)}
        if period > 1 and remainder == 0 and len(phases) == 1:
            value, chunked[axis] = phases.pop(), Chunked((coarse, Axis(f"{axis}p", period)))
    if not chunked:
        return None
    draft = Rewrite(chunked=chunked)
    draft.result = draft.store(value, draft.result_axes(site.axes))
    return Offer(written, {"once for all copies": draft})


def _shorter_windows(site: Site) -> Offer | None:
    factors, summed = notation.factorise(site.value)
    if not (slides := find_slides(factors, site.axes, summed)):
        return None
    image, draft = factors.pop(slides[0].factor), Rewrite()
    filters = notation.product([ex.const(1, image.dtype), *factors])
    dense = _expanded(site, filters)
    for slide in slides:
        first, step = _nonzero_taps(site, dense, slide.tap)
        if step > 1:
            tap = Axis(slide.tap.name, (slide.tap.high - first) // step + 1)
            image, dense = (_at(x, slide.tap, first + step * tap.index) for x in (image, dense))
            summed[summed.index(slide.tap)], filters = tap, dense
    slides = find_slides([image], site.axes, summed)
    image, filters, summed = _by_phase(site, draft, image, filters, summed, slides)
    draft.result = notation.reduction("sum", notation.product([image, filters]), summed)
    return None if draft.result is site.value else Offer(site.value, {"shorter windows": draft})


def _may_have_zero_taps(node: Node) -> bool:
    if not is_host_weight(node) or not node.shape or ix.high(node.shape[-1]) < 3:
        return False
    if isinstance(node.attr, DerivedWeight):
        return ix.high(node.shape[-1]) > 3 and size_of(node) <= MAX_INSPECTED_ELEMENTS
    return not node.attr.array[(0,) * (len(node.shape) - 1) + (1,)]


def _nonzero_taps(site: Site, filters: Expr, tap: Axis) -> tuple[int, int]:
    """The first that may not be zero, and the step to the next."""
    if filters.op == "load" and tap.index in filters.attr.at:
        if not _may_have_zero_taps(node := site.node_of(filters)):
            return 0, 1
        by_tap = np.moveaxis(node.attr.array != 0, filters.attr.at.index(tap.index), 0)
        taps = [n for n in range(tap.high + 1) if by_tap[n].any()]
    else:
        taps = [n for n in range(tap.high + 1) if _at(filters, tap, n).value != 0]
    return (taps[0], gcd(*(n - taps[0] for n in taps))) if len(taps) > 1 else (0, 1)


class _Stretch(NamedTuple):
    """Element `period * q + phase` is `coarse` at `q + shifts[phase]`, or zero if there is none."""

    coarse: Expr
    axis: Axis  # The `q`.
    shifts: list[int | None]


def _stretch(image: Expr, axis: Axis) -> _Stretch | None:
    if (period := _period(image, axis)) == 1:
        return None
    # The phases are compared on an axis with no near ends, whose bounds would simplify them.
    free = ix.Var("q", -2 * axis.high - 4, 2 * axis.high + 4)
    phases = [_at(image, axis, period * free.index + phase) for phase in range(period)]
    if (first := next((x for x in phases if x.value != 0), None)) is None:
        return None
    known: dict[Expr, int | None] = {x: None for x in phases if x.value == 0}
    for shift in (1, 0):
        known[ex.substitute(first, {free: free.index + shift})] = shift
    if not known.keys() >= {*phases}:
        return None
    coarse = Axis(f"{axis}c", ix.ceil_div(axis.extent, period) + 1)
    return _Stretch(ex.substitute(first, {free: coarse.index}), coarse, [known[x] for x in phases])


def _by_phase(
    site: Site, draft: Rewrite, image: Expr, filters: Expr, summed: list[Axis], slides: list[Slide]
) -> tuple[Expr, Expr, list[Axis]]:
    """The image, the filters and the summed axes, with a phase for each stretched dimension."""
    own = [Axis(f"n{i}", size) for i, size in enumerate(image.attr.buffer.shape)]
    whole = ex.load(Access(image.attr.buffer, tuple(axis.index for axis in own)))
    coarse, at = notation.guarded(_expanded(site, whole)), list(image.attr.at)
    choices, chunked, old_taps, new_summed = [], {}, [], list(summed)
    for slide in (x for x in slides if x.stride == 1):
        if (stretch := _stretch(coarse, own[slide.dimension])) is None:
            continue
        period = len(stretch.shifts)
        skipped, first, selection = _selection(slide, stretch.shifts)
        step = Axis(f"{slide.axis}q", ix.ceil_div(slide.axis.extent + skipped, period))
        phase, tap = Axis(f"{slide.axis}p", period), Axis(f"{slide.tap}q", selection.shape[1])
        places = phase.index, tap.index, slide.tap.index
        choices.append(site.constant(selection.astype(image.dtype), *places))
        coarse, own[slide.dimension] = stretch.coarse, stretch.axis
        at[slide.dimension] = step.index + first + tap.index
        chunked[slide.axis] = Chunked((step, phase), skipped)
        old_taps.append(slide.tap)
        new_summed[summed.index(slide.tap)] = tap
    if not chunked:
        return image, filters, summed
    draft.chunked, new_summed = chunked, [axis for axis in new_summed if axis.extent != 1]
    stored = draft.store(coarse, own)
    # A zero among the new filters would turn an infinity into NaN, where nothing read it before.
    draft.require_at_most(
        ex.compute("mul", draft.largest(stored), draft.largest(filters)),
        float(np.finfo(image.dtype).max) / ex.volume(summed),
    )
    merged = notation.reduction(
        "sum", ex.compute("mul", filters, notation.product(choices)), old_taps
    )
    phases = [x.axes[1] for x in chunked.values()]
    filters = draft.store(merged, [*phases, *site.axes, *new_summed])
    positions: dict[ix.Var, Index] = dict(zip(own, at, strict=True))
    return ex.substitute(notation.guarded(stored), positions), filters, new_summed


def _selection(slide: Slide, shifts: list[int | None]) -> tuple[int, int, Array]:
    """Which old taps each new tap of each phase adds up, as `[phase, new tap, old tap]`.

    Starting a few outputs early can make all phases read the same elements. So this also gives how
    many outputs to skip, and which element the first new tap reads.
    """
    period, options = len(shifts), []
    for skipped in range(period):
        reads = []
        for phase, tap in np.ndindex(period, slide.tap.high + 1):
            step, rest = divmod(phase - skipped + slide.start + slide.dilation * tap, period)
            if (shift := shifts[rest]) is not None:
                reads.append((phase, step + shift, tap))
        places = [place for _, place, _ in reads]
        selection = np.zeros((period, max(places) - min(places) + 1, slide.tap.high + 1))
        for phase, place, tap in reads:
            selection[phase, place - min(places), tap] = 1
        options.append((skipped, min(places), selection))
    return min(options, key=lambda option: option[2].size)
