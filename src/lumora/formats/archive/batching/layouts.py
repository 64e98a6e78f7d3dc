"""Where the rows of a batch are in a tensor, and the arithmetic of one row's share of a size."""

from collections.abc import Iterator
from typing import NamedTuple

from lumora.graph import index as ix
from lumora.graph.index import Index, Shape, Var


class RowLayout(NamedTuple):
    """Position `p` along `axis` belongs to row `p // inner % rows`.

    So the axis is `[blocks, rows, inner]` flattened. After `[batch, heads]` is merged into one
    axis, `inner` is `heads`. After `[time, batch]` is merged, it is 1, and there are `time` blocks.

    A tensor that all rows share has the layout None.
    """

    axis: int
    inner: Index

    def shifted(self, axes: int) -> "RowLayout":
        """The layout after that many axes are inserted in front, or removed if it is negative."""
        return RowLayout(self.axis + axes, self.inner)


class BatchSize:
    """The number of rows in one bucket: a symbol, or an integer if the bucket has one size."""

    def __init__(self, rows: Var) -> None:
        self._rows, self.max = rows, rows.high

    def appears_in(self, *sizes: Index) -> bool:
        return any(self._rows in ix.free(size) for size in sizes)

    def per_row(self, size: Index) -> Index | None:
        """`size / rows`, if that is exact and the same for every number of rows."""
        share = _exact_quotient(size, self._rows.index)
        return None if share is None or self.appears_in(share) else share

    def row_shape(self, shape: Shape, layout: RowLayout | None) -> Shape | None:
        """The shape of one row's part of a tensor, unless that depends on the number of rows."""
        if layout is not None:
            if (share := self.per_row(shape[layout.axis])) is None:
                return None
            shape = (*shape[: layout.axis], share, *shape[layout.axis + 1 :])
        return None if self.appears_in(*shape) else shape

    def whole_blocks(self, size: Index, layout: RowLayout) -> Index | None:
        """One row's share of `size` positions along the layout's axis, if they are whole blocks."""
        share = self.per_row(size)
        return None if share is None or _exact_quotient(share, layout.inner) is None else share

    def before_reshape(self, layout: RowLayout, shape: Shape, source: Shape) -> RowLayout | None:
        """The layout in `source` that a reshape to `shape` turns into `layout`, if there is one.

        A reshape keeps the stride between rows, in row-major order. One axis must span all rows.
        """
        stride = layout.inner * ix.count(shape[layout.axis + 1 :])
        for axis, size in enumerate(source):
            if (share := self.per_row(size)) is None:
                continue
            trailing = ix.count(source[axis + 1 :])
            inner = share if share * trailing == stride else _exact_quotient(stride, trailing)
            if inner is not None and _exact_quotient(share, inner) is not None:
                return RowLayout(axis, inner)
        return None

    def likely_layouts(self, shape: Shape, inner: Index = 1) -> Iterator[RowLayout]:
        """Layouts to try for a tensor whose reader does not determine one."""
        for axis, size in enumerate(shape):
            if self.max > 1 and (share := self.per_row(size)) is not None:
                for candidate in dict.fromkeys((share, inner, 1)):
                    if _exact_quotient(share, candidate) is not None:
                        yield RowLayout(axis, candidate)


def _exact_quotient(size: Index, divisor: Index) -> Index | None:
    """`size / divisor`, where that is provably exact."""
    if size == divisor or divisor == 1:
        return 1 if size == divisor else size
    if ix.high(divisor) < 1:
        return None
    quotient = 0 if size == 0 else ix.divide(size, divisor)[0]
    return quotient if quotient * divisor == size else None
