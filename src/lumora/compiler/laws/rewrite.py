"""A rewrite: another way to compute a site, as a few tables and a result that reads them.

It may come with checks. They test, in each call, that it has lost no range or accuracy on these
inputs. If one fails the call is made again without it: see `runtime/program.py`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lumora.compiler.algebra.online import at_least
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.tiles import loads
from lumora.compiler.ir.windows import footprint
from lumora.compiler.laws import notation
from lumora.graph import index as ix
from lumora.graph.index import Index

# A product that underflows is off by up to the smallest subnormal number, and later factors magnify
# that error. If they scale it by no more than this, it stays subnormal over any sum.
HARMLESS_LATER_SCALE = 2.0**7
# A scale up to this is accepted if the error is lost in the rounding of the largest result.
MAX_LATER_SCALE = 2.0**30
MAX_OUTLIER = 2.0**14  # Over the mean magnitude. Ordinary activations stay far below it.


class Table(NamedTuple):
    """An array with `value` at each point of `axes`. One kernel computes it, or else the loader."""

    axes: tuple[Axis, ...]
    value: Expr

    @property
    def buffer(self) -> Buffer:
        shape = tuple(axis.extent for axis in self.axes)
        is_static = all(isinstance(var, Axis) for x in ex.walk([self.value]) for var in x.free)
        is_static &= all(isinstance(size, int) for size in shape)
        is_constant = is_static and all(x.attr.buffer.scope == "weight" for x in loads(self.value))
        name = f"{self.value.digest} {' '.join(axis.key for axis in self.axes)}"
        return Buffer(name, self.value.dtype, shape, "weight" if is_constant else "data")

    @property
    def load(self) -> Expr:
        return ex.load(Access(self.buffer, tuple(axis.index for axis in self.axes)))


class Chunked(NamedTuple):
    """One of the site's axes, as a part of the flattened `axes` that begins at `start`."""

    axes: tuple[Axis, ...]
    start: Index = 0


@dataclass
class Rewrite:
    """`result` is over the site's axes, but with those in `chunked` replaced."""

    result: Expr = ex.FALSE
    tables: dict[Buffer, Table] = field(default_factory=dict)
    chunked: Mapping[Axis, Chunked] = field(default_factory=dict)
    checks: list[Expr] = field(default_factory=list)
    is_fused: bool = False  # It is another rewrite with its tables kept inside one kernel's tiles.

    @property
    def computed_tables(self) -> list[Table]:
        """Those that each call computes."""
        return [table for buffer, table in self.tables.items() if buffer.scope != "weight"]

    def result_axes(self, site_axes: Axes) -> tuple[Axis, ...]:
        return replace_axes(site_axes, {a: x.axes for a, x in self.chunked.items()})

    def store(self, value: Expr, order: Axes = ()) -> Expr:
        """The load of a new table. Its axes are in this `order`, after any others."""
        own = ex.axes_of(value)
        others = sorted(own.difference(order), key=lambda axis: axis.key)
        return self.add(Table((*others, *(axis for axis in order if axis in own)), value))

    def store_windows(self, value: Expr, order: Axes, taps: Axes) -> Expr:
        """Like `store`, but overlapping windows along any of `taps` share their elements."""
        found = footprint(value, tuple(axis for axis in order if axis not in taps), tuple(taps))
        order = replace_axes(order, {old: (new,) for new, old in found.origins.items()})
        return ex.substitute(self.store(found.value, order), found.positions)

    def store_flattened(
        self, value: Expr, order: Axes, pair: tuple[Axis, Axis], flat: Axis
    ) -> Expr:
        """Like `store`, but the load reads two neighbouring axes through one, `flat`."""
        axes = tuple(axis for axis in order if axis in value.free or axis in pair)
        load, first = self.add(Table(axes, value)), axes.index(pair[0])
        buffer, at, _ = load.attr
        shape = (*buffer.shape[:first], pair[0].extent * pair[1].extent, *buffer.shape[first + 2 :])
        self.tables[buffer._replace(shape=shape)] = self.tables.pop(buffer)
        at = (*at[:first], flat.index, *at[first + 2 :])
        return ex.load(Access(buffer._replace(shape=shape), at))

    def add(self, table: Table) -> Expr:
        self.tables[table.buffer] = table
        return table.load

    def largest(self, x: Expr) -> Expr:
        """A bound on the magnitude of `x`, which is NaN if it holds one."""
        if x.op == "const":
            return ex.compute("abs", x)
        return self.store(notation.reduction("max", *_magnitudes(x)))

    def largest_unless_outlier(self, x: Expr) -> Expr:
        """The same, but NaN if it is so far above the mean that its rounding would swamp others."""
        size, axes = _magnitudes(x)
        largest, total = (notation.reduction(kind, size, axes) for kind in ("max", "sum"))
        count = ex.compute("cast", ex.integer(ix.count(a.extent for a in axes)), dtype=x.dtype)
        limit = ex.compute("mul", ex.compute("div", total, count), ex.const(MAX_OUTLIER, x.dtype))
        is_outlier = ex.compute("less", limit, largest)
        return self.store(ex.compute("select", is_outlier, ex.const(np.nan, x.dtype), largest))

    def require_at_most(self, value: Expr, limit: Expr | float) -> None:
        """The check fails for NaN too."""
        bound = limit if isinstance(limit, Expr) else ex.const(limit, value.dtype)
        tiny = ex.const(np.finfo(value.dtype).tiny, value.dtype)
        self.checks.append(ex.compute("less", value, ex.compute("add", bound, tiny)))

    def require_finite_result(self, axes: Axes) -> Expr:
        """An overflow on the way shows in the result. Gives its largest magnitude."""
        self.result = self.store(self.result, axes)
        largest = self.largest(self.result)
        self.require_at_most(largest, float("inf"))
        return largest

    def require_no_magnified_underflow(self, later_factors: Iterable[Expr], result: Expr) -> None:
        """`later_factors` multiply a product that the program as written does not compute.

        `result` is at most the largest magnitude among the results.
        """
        if scales := [at_least(self.largest(x), ex.const(1, x.dtype)) for x in later_factors]:
            scale, limits = notation.product(scales), np.finfo(result.dtype)
            allowed = ex.compute("mul", result, ex.const(limits.eps / limits.tiny, result.dtype))
            harmless = ex.const(HARMLESS_LATER_SCALE, allowed.dtype)
            self.require_at_most(scale, at_least(allowed, harmless))
            self.require_at_most(scale, MAX_LATER_SCALE)


def _magnitudes(x: Expr) -> tuple[Expr, list[Axis]]:
    """`abs(x)`, and its axes in the order of memory."""
    if x.op == "load" and ex.volume(ex.axes_of(x)) >= ix.high(ix.count(x.attr.buffer.shape)):
        # Windows overlap, so their array is read instead.
        axes = [Axis(f"m{i}", size) for i, size in enumerate(x.attr.buffer.shape)]
        x = ex.load(Access(x.attr.buffer, tuple(axis.index for axis in axes)))
    order = dict.fromkeys(a for y in ex.walk([x]) for i in y.indices for a in _by_step(i))
    return ex.compute("abs", x), [axis for axis in order if axis in x.free]


def _by_step(position: Index) -> Sequence[Axis]:
    steps = dict(ix.parts(position)[0])
    axes = (var for var in ix.free(position) if isinstance(var, Axis))
    return sorted(axes, key=lambda axis: (-abs(steps.get(axis, 0)), axis.key))


class Offer(NamedTuple):
    """What a law found at a site."""

    written: Expr  # All that a rewrite would replace.
    rewrites: Mapping[str, Rewrite]
    share_run: float = 1.0  # Of the work as written. Kernels skip the rest, which is masked.


def multiply_adds(value: Expr, axes: Axes) -> int:
    """The terms of all sums in `value`, or the points of `axes` if that is more."""
    terms = sum(ex.volume({*ex.axes_of(x), *x.attr}) for x in ex.reductions([value]))
    return max(terms, ex.volume(axes))


def operations(value: Expr, axes: Axes) -> int:
    """The arithmetic for `value` at each point of `axes`, if nothing is computed twice."""
    parts = (x for x in ex.walk([value]) if x.args and x.op not in ex.REDUCTIONS)
    return multiply_adds(value, axes) + sum(ex.volume(ex.axes_of(x)) for x in parts)


def elements_read(value: Expr) -> dict[Buffer, int]:
    found: dict[Buffer, int] = {}
    for x in loads(value):
        size = min(ex.volume(ex.axes_of(x)), ix.high(ix.count(x.attr.buffer.shape)))
        found[x.attr.buffer] = max(found.get(x.attr.buffer, 0), size)
    return found
