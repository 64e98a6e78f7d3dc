"""Instruction selection: matches sums of narrow products against a device's dot instructions.

A matched sum that is short is computed inline, inside the loop that reads it, as a quantised
weight's block is. A long one is first split into short ones.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.target import Dot
from lumora.graph import dtypes
from lumora.graph import index as ix

MAX_INLINE_TERMS = 32  # One block of the usual quantised formats. Weights are laid out for it.


class DotMatch(NamedTuple):
    """Each of `terms` pairs a weight, or a bit field of one, with a load that all lanes share."""

    dot: Dot
    terms: list[tuple[Expr, Expr]]


@lru_cache(maxsize=1 << 12)
def match_dot(total: Expr, dots: Sequence[Dot]) -> DotMatch | None:
    """The first instruction that computes the sum `total` exactly, along its last axis."""
    if total.op != "sum" or len(total.args) > 1 or not isinstance(total.attr[-1].extent, int):
        return None
    axis, terms = total.attr[-1], []
    for product in addends(total.args[0]):
        if product.op != "mul" or any(x.op != "cast" for x in product.args):
            return None
        shared, weight = sorted((x.args[0] for x in product.args), key=_is_weight)
        is_contiguous = all(_is_contiguous(x, axis) for x in (field_source(weight), shared))
        if not (_is_weight(weight) and is_contiguous):
            return None
        terms.append((weight, shared))
    length = min(axis.extent, MAX_INLINE_TERMS)
    for dot in dots:
        fits = all(_fits(weight, dot.weight) and x.dtype == dot.shared for weight, x in terms)
        is_whole = axis.extent % length == 0 and length % dot.group == 0
        if fits and is_whole and dot.total == total.dtype and _cannot_saturate(dot, terms, length):
            return DotMatch(dot, terms)
    return None


def match_inline(x: Expr, dots: Sequence[Dot]) -> DotMatch | None:
    """The match for a sum that is short enough to be inline, if its weights are laid out for it."""
    found = match_dot(x, dots)
    if found is None or len(x.attr) > 1 or x.attr[0].extent > MAX_INLINE_TERMS:
        return None
    panels = [field_source(weight).attr.buffer.panel for weight, _ in found.terms]
    return found if all(panel and panel.group == found.dot.group for panel in panels) else None


def needs_stage(x: Expr, dots: Sequence[Dot]) -> bool:
    """Whether `x` is a reduction that cannot be computed inline."""
    return x.op in ex.REDUCTIONS and not match_inline(x, dots)


def split_long_sums(root: Expr, dots: Sequence[Dot]) -> Expr:
    """Rewrites each long sum that an instruction matches as a sum of inline ones."""

    def split(x: Expr) -> Expr | None:
        if not match_dot(x, dots) or match_inline(x, dots):
            return None
        *others, axis = x.attr
        inner = Axis(f"{axis}i", min(axis.extent, MAX_INLINE_TERMS))
        outer = Axis(f"{axis}o", axis.extent // inner.extent)
        body = ex.substitute(x.args[0], {axis: outer.index * inner.extent + inner.index})
        short = ex.make("sum", (body,), x.dtype, (inner,))
        axes = tuple(others) if outer.extent == 1 else (*others, outer)
        return ex.make("sum", (short,), x.dtype, axes) if axes and match_inline(short, dots) else x

    return ex.replace_outermost(root, split)


def field_source(x: Expr) -> Expr:
    """The value under a bit field's masks, shifts and offsets, or `x` itself if it has none."""
    if x.op == "bitcast" and x.dtype.itemsize == 1:
        return field_source(x.args[0])
    is_shift = x.op == "div" and ex.exact_log2(x.args[1]) is not None
    is_field = is_shift or x.op == "bitand" or (x.op == "add" and x.dtype.itemsize == 1)
    return field_source(x.args[0]) if is_field and x.args[1].op == "const" else x


def addends(x: Expr) -> list[Expr]:
    return [term for arg in x.args for term in addends(arg)] if x.op == "add" else [x]


def _is_weight(x: Expr) -> bool:
    return field_source(x).op == "load" and field_source(x).attr.buffer.scope == "weight"


def _is_contiguous(x: Expr, axis: Axis) -> bool:
    """Whether `x` is a load that runs along `axis`, from the start of a group of up to four."""
    if x.op != "load" or x.attr.guarded or not x.attr.at:
        return False
    *leading, last = x.attr.at
    start = last - axis.index
    is_aligned = ix.divide(start, min(axis.high + 1, 4))[1] == 0
    return is_aligned and all(axis not in ix.free(i) for i in (*leading, start))


def _range(x: Expr) -> tuple[int, int]:
    """The least and the greatest value of an integer, or of a bit field of one."""
    if x.op == "bitand" and x.args[1].value >= 0:
        return 0, int(x.args[1].value)
    if x.op == "div":
        low, high = _range(x.args[0])
        return low // int(x.args[1].value), high // int(x.args[1].value)
    return int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)


def _fits(x: Expr, dtype: dtypes.DType) -> bool:
    if x.dtype not in dtypes.INTEGERS or dtype not in dtypes.INTEGERS:
        return x.dtype == dtype
    (low, high), limits = _range(x), np.iinfo(dtype)
    return x.dtype.itemsize <= dtype.itemsize and limits.min <= low and high <= limits.max


def _cannot_saturate(dot: Dot, terms: list[tuple[Expr, Expr]], length: int) -> bool:
    """An instruction with a limit keeps two narrow sums, each of half of the `length` steps."""
    largest = (max(map(abs, _range(weight))) * -_range(x)[0] for weight, x in terms)
    return not dot.limit or sum(largest) * length // 2 <= dot.limit
