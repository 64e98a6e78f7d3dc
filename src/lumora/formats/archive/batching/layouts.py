"""Where the rows of a batch lie in a tensor, and how views move them."""

from collections.abc import Iterator
from typing import NamedTuple

from lumora.graph import index as ix
from lumora.graph.index import Index, Shape, Var


class Layout(NamedTuple):
    """Position `p` along `axis` belongs to row `p // inner % rows`.

    So the axis is `[blocks, rows, inner]` flattened. After `[batch, heads]` is merged into one
    axis, `inner` is `heads`. After `[time, batch]` is merged, it is 1, and there are `time` blocks.
    """

    axis: int
    inner: Index


class Batch:
    """The number of rows in one bucket: a symbol, or an integer if the bucket has one size."""

    def __init__(self, rows: Var) -> None:
        self._var, self.rows, self.most = rows, rows.index, rows.high

    def is_in(self, *sizes: Index) -> bool:
        return any(self._var in ix.free(size) for size in sizes)

    def per_row(self, size: Index) -> Index | None:
        """`size / rows`, if that is exact and the same for every number of rows."""
        share = _quotient(size, self.rows)
        return None if share is None or self.is_in(share) else share

    def row_shape(self, shape: Shape, layout: Layout | None) -> Shape | None:
        """The shape of one row's part of a tensor. Without a layout, all rows share the tensor."""
        if layout is not None:
            if (share := self.per_row(shape[layout.axis])) is None:
                return None
            shape = (*shape[: layout.axis], share, *shape[layout.axis + 1 :])
        return None if self.is_in(*shape) else shape

    def whole_blocks(self, size: Index, layout: Layout) -> Index | None:
        """One row's share of `size` positions along the layout's axis, if they are whole blocks."""
        share = self.per_row(size)
        return None if share is None or _quotient(share, layout.inner) is None else share

    def before_reshape(self, layout: Layout, shape: Shape, source: Shape) -> Layout | None:
        """A reshape keeps the distance between rows in row-major order. One axis must span them."""
        stride = layout.inner * ix.count(shape[layout.axis + 1 :])
        for axis, size in enumerate(source):
            if (share := self.per_row(size)) is None:
                continue
            trailing = ix.count(source[axis + 1 :])
            inner = share if share * trailing == stride else _quotient(stride, trailing)
            if inner is not None and _quotient(share, inner) is not None:
                return Layout(axis, inner)
        return None

    def likely_layouts(self, shape: Shape, inner: Index = 1) -> Iterator[Layout]:
        """Layouts to try for a tensor whose reader does not decide it."""
        for axis, size in enumerate(shape if self.most > 1 else ()):
            if (share := self.per_row(size)) is not None:
                fitting = (x for x in (share, inner, 1) if _quotient(share, x) is not None)
                yield from (Layout(axis, x) for x in dict.fromkeys(fitting))


def _quotient(size: Index, divisor: Index) -> Index | None:
    """`size / divisor`, where that is provably exact."""
    if size == divisor or divisor == 1:
        return 1 if size == divisor else size
    if ix.high(divisor) < 1:
        return None
    quotient = 0 if size == 0 else ix.divide(size, divisor)[0]
    return quotient if quotient * divisor == size else None
