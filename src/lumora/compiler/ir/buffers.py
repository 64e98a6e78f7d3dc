"""Arrays in memory, their layouts, and accesses to their elements."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Shape


class Panel(NamedTuple):
    """A blocked layout, like that of a packed matrix in a BLAS.

    `axis` is split into panels of `width`. The panel number becomes the outermost dimension and the
    position in the panel the innermost, except that `group` neighbours along the last axis stay
    adjacent. So (n, k) with `Panel(0, 16, 4)` is stored as (n / 16, k / 4, 16, 4).
    """

    axis: int
    width: int
    group: int = 1
    stacked: int = 0  # This many leading axes pick one of a stack of matrices, and stay outermost.


class Buffer(NamedTuple):
    """An array, row-major or in panels. `scope` is `data`, `weight`, `state` or `local`."""

    name: str
    dtype: DType
    shape: Shape
    scope: str = "data"
    panel: Panel | None = None

    def _arrange(self, items: Shape, cut: Callable[[Index, int], tuple[Index, Index]]) -> Shape:
        """A shape or an index in storage order. `cut` splits one entry into (outer, inner)."""
        if self.panel is None:
            return items
        axis, width, group, stacked = self.panel
        (outer, inner), rest = cut(items[axis], width), items[stacked:axis] + items[axis + 1 :]
        if group == 1:
            return (*items[:stacked], outer, *rest, inner)
        groups, member = cut(rest[-1], group)
        return (*items[:stacked], outer, *rest[:-1], groups, inner, member)

    @property
    def stored_shape(self) -> Shape:
        return self._arrange(self.shape, lambda size, part: (ix.ceil_div(size, part), part))

    @property
    def nbytes(self) -> int:
        return max(ix.high(ix.count(self.stored_shape)), 0) * self.dtype.itemsize

    def offset(self, index: Shape) -> Index:
        """The position in memory, in elements, of the element at `index`."""
        return _offset(self, tuple(index))


@lru_cache(maxsize=1 << 12)
def _offset(buffer: Buffer, index: Shape) -> Index:
    total: Index = 0
    for position, size in zip(buffer._arrange(index, ix.divide), buffer.stored_shape, strict=True):
        total = total * size + position
    return total


class Access(NamedTuple):
    """An element of a buffer. If `guarded`, it may be out of bounds, and then reads as zero."""

    buffer: Buffer
    at: Shape
    guarded: bool = False

    @property
    def margins(self) -> list[Index]:
        """The distances to the buffer's edges that may be negative, if the access is guarded."""
        if not self.guarded:
            return []
        bounds = zip(self.at, self.buffer.shape, strict=True)
        return [margin for i, n in bounds for margin in (i, n - 1 - i) if ix.low(margin) < 0]

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.at)}{'?' if self.guarded else ''}"
