"""Law: a small bilinear map has a cheaper scheme, which `schemes.py` keeps as data.

A few neighbouring outputs of a sliding window are such a map. Its transforms are linear, so they
move out of the sum over channels. What is left inside is a matrix product with fewer terms.
"""

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.facts import GraphFacts, is_float_sum
from lumora.compiler.laws.rewrite import Chunked, Offer, Rewrite
from lumora.compiler.laws.schemes import SCHEMES, Matrices, Scheme, matrices
from lumora.compiler.laws.site import Site
from lumora.compiler.laws.windows import Slide, find_slides
from lumora.graph import index as ix
from lumora.graph.node import Node

MAX_AXES = 2  # Errors multiply from axis to axis, and so do the sizes of the transformed arrays.
# The most rounding error, as a multiple of the plain sum's. The search accepts more from a kernel.
MAX_ERROR_RATIO = 10


def is_candidate(node: Node, facts: GraphFacts) -> bool:
    return is_float_sum(node) and node.inputs[0].op == "mul" and node.inputs[0] in facts.windowed


def offer(site: Site) -> Offer | None:
    site.set_value(site.value)
    factors, summed = notation.factorise(site.value)
    slides = [x for x in find_slides(factors, site.axes, summed) if x.stride == x.dilation == 1]
    if not slides or len(factors) != 2:
        return None
    image, filters = factors[slides[0].factor], factors[1 - slides[0].factor]
    if filters.free <= image.free:  # No transformed input would be used twice.
        return None
    rewrites = {}
    for products in sorted({scheme.products for scheme in SCHEMES}):
        known = {scheme.taps: scheme for scheme in SCHEMES if scheme.products == products}
        usable = [(x, known[x.tap.high + 1]) for x in slides if x.tap.high + 1 in known]
        parts = [_part(*pair) for pair in usable[-MAX_AXES:] if pair[0].tap in filters.free]
        if parts and prod(x.scheme.error for x in parts) <= MAX_ERROR_RATIO:
            outputs = "x".join(str(x.scheme.outputs) for x in parts)
            taps = "x".join(str(x.scheme.taps) for x in parts)
            name, rewrite = (
                f"Winograd F({outputs}, {taps})",
                partial(_rewrite, site, image, filters),
            )
            rewrites[name] = rewrite(summed, parts, is_fused=False)
            rewrites[f"{name} in one kernel"] = rewrite(summed, parts, is_fused=True)
    return Offer(site.value, rewrites)


class _Part(NamedTuple):
    """One axis, in tiles. Each has a few inputs, products and outputs."""

    slide: Slide
    scheme: Scheme
    matrices: Matrices
    tile: Axis
    input: Axis
    point: Axis
    output: Axis


def _part(slide: Slide, scheme: Scheme) -> _Part:
    name, tiles = slide.axis.name, ix.ceil_div(slide.axis.extent, scheme.outputs)
    sizes = {"t": tiles, "i": scheme.products, "p": scheme.products, "o": scheme.outputs}
    return _Part(slide, scheme, matrices(scheme), *(Axis(name + x, n) for x, n in sizes.items()))


def _rewrite(
    site: Site, image: Expr, filters: Expr, summed: list[Axis], parts: list[_Part], is_fused: bool
) -> Rewrite:
    """If it `is_fused`, no transformed array leaves a tile, but each tile reads all weights."""

    def entry(matrix: np.ndarray, row: Axis, column: Axis) -> Expr:
        return site.constant(matrix.astype(image.dtype), row.index, column.index)

    def transform(value: Expr, matrix: np.ndarray, row: Axis, column: Axis) -> Expr:
        return notation.reduction(
            "sum", ex.compute("mul", entry(matrix, row, column), value), [column]
        )

    draft = Rewrite(
        is_fused=is_fused, chunked={x.slide.axis: Chunked((x.tile, x.output)) for x in parts}
    )
    taps, points = [x.slide.tap for x in parts], [x.point for x in parts]
    # The longest axes go innermost, for the vectors to run along.
    channels = sorted((axis for axis in summed if axis not in taps), key=lambda axis: axis.high)
    tiled = replace_axes(site.axes, {x.slide.axis: (x.tile,) for x in parts})
    groups = [axis for axis in tiled if axis in filters.free and axis in image.free]
    columns = [axis for axis in tiled if axis in filters.free and axis not in groups]
    columns.sort(key=lambda axis: axis.high)
    rows = [axis for axis in tiled if axis not in filters.free]

    inputs = notation.guarded(image)
    for x in parts:
        start = x.tile.index * x.scheme.outputs
        inputs = ex.substitute(inputs, {x.slide.axis: start, x.slide.tap: x.input.index})
    for x in parts:
        inputs = transform(inputs, x.matrices.for_inputs, x.point, x.input)
    if not is_fused:
        inputs = draft.store_windows(inputs, [*groups, *points, *rows, *channels], channels)

    spread = notation.product(entry(x.matrices.for_filter, x.point, x.slide.tap) for x in parts)
    weights = notation.reduction("sum", ex.compute("mul", filters, spread), taps)
    weights = draft.store(weights, [*groups, *points, *channels, *columns])

    total = notation.reduction("sum", ex.compute("mul", inputs, weights), channels)
    draft.result = total if is_fused else draft.store(total, [*groups, *points, *rows, *columns])
    for x in parts:
        draft.result = transform(draft.result, x.matrices.for_outputs, x.output, x.point)

    # A NaN, an infinity or an outlier's rounding would spread to the whole of its tile. The
    # transforms also need headroom.
    growth = prod(float(np.abs(m).sum(axis=1).max()) for x in parts for m in x.matrices)
    limit = float(np.finfo(image.dtype).max) / growth
    sizes = [draft.largest_unless_outlier(site.whole(image)), draft.largest(site.whole(filters))]
    for size in sizes:
        draft.require_at_most(size, limit)
    draft.require_at_most(notation.product(sizes), limit / ex.volume(channels))
    return draft
