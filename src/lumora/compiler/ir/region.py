"""A region: the fused operations of one kernel, as scalar expressions (`expr.py`) to store."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axis, Expr, axes_of, load, show, walk
from lumora.graph import index as ix
from lumora.graph.index import Var


class RangeGuard(NamedTuple):
    """A rewritten region's fallback: a tile in which `test` is ever true is computed as written."""

    test: Expr
    as_written: tuple[Expr, ...]


@dataclass(frozen=True)
class Region:
    """A fused group of operations, which becomes one kernel.

    At each point of `axes`, every value is written to its target, or added to it if `mode` is
    `add`. Along `serial` axes the targets may repeat, so those run in order.

    It is tiled for its `share` of the device. Other kernels run beside it on the rest.
    """

    axes: tuple[Axis, ...]
    targets: tuple[Access, ...]
    values: tuple[Expr, ...]
    buffers: tuple[Buffer, ...]
    serial: frozenset[Axis] = frozenset()
    mode: str = "set"
    guard: RangeGuard | None = None
    share: float = 1.0

    @cached_property
    def roots(self) -> list[Expr]:
        guard = [self.guard.test, *self.guard.as_written] if self.guard else []
        return [*self.values, *map(load, self.targets), *guard]

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(self.roots)

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The dynamic sizes and loop counters whose values a launch must supply."""
        shapes = [axis.extent for axis in self.axes] + [n for b in self.buffers for n in b.shape]
        found = {var for x in self.exprs for var in x.free}.union(*map(ix.free, shapes))
        return tuple(sorted((v for v in found if not isinstance(v, Axis)), key=lambda v: v.key))

    @cached_property
    def key(self) -> str:
        """A hash of the structure. Regions with equal keys share a kernel and a tuning record."""
        digests = [x.digest for x in self.roots]
        text = repr(([var.key for var in self.axes + self.sizes], digests, self.mode, self.buffers))
        text += f" {self.share}" if self.share < 1 else ""
        return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()

    def map_values(self, change: Callable[[Expr], Expr]) -> Region:
        """The region with `change` applied to each value, and to its guard."""
        guard = self.guard
        guard = guard and RangeGuard(change(guard.test), tuple(map(change, guard.as_written)))
        return replace(self, values=tuple(map(change, self.values)), guard=guard)

    def verify(self) -> None:
        """Assert that the region is well formed."""
        for x in self.exprs:
            if x.op == "load":
                assert x.attr.buffer in self.buffers, f"{x} reads an unknown buffer"
                assert len(x.attr.at) == len(x.attr.buffer.shape), f"{x} has the wrong rank"
        for target, value in zip(self.targets, self.values, strict=True):
            assert target.buffer.dtype == value.dtype, f"{target} cannot hold {value.dtype}"
            assert axes_of(value, load(target)) <= {*self.axes}, f"{value} has an unbound axis"

    def __str__(self) -> str:
        loops = ", ".join(f"{axis} < {axis.extent}" for axis in self.axes)
        sign = "+=" if self.mode == "add" else "="
        text = f"for {loops}: {', '.join(map(str, self.targets))} {sign} {show([*self.values])}"
        text += f"\non {self.share:.0%} of the device" if self.share < 1 else ""
        return f"{text}\nas written if {self.guard.test}" if self.guard else text
