"""Law: a term that is provably zero is not computed. This file has the terms outside a band.

    sum_j([first <= i - j <= last] * f(i, j))  =  sum_t(f(i, i - last + t))

A diagonal matrix is a band of one. Rows that are taken in chunks share the other operand's loads.
A triangle needs no rewrite, since kernels skip masked blocks: see `tiling/skipping.py`.
"""

from lumora.compiler.ir.expr import Axis
from lumora.compiler.laws.masks import read_masked_sum
from lumora.compiler.laws.rewrite import Chunked, Offer, Rewrite
from lumora.compiler.laws.site import Site
from lumora.graph import index as ix

CHUNK_SIZES = (16, 64)


def offer(site: Site) -> Offer | None:
    if (masked := read_masked_sum(site)) is None:
        return None
    i, width, rewrites = masked.i, masked.last - masked.first, {}
    if width >= masked.j.high:
        return None
    for size in (1, *(n for n in CHUNK_SIZES if width and n <= i.high)):
        chunk, row = Axis("chunk", ix.ceil_div(i.extent, size)), Axis("row", size)
        column, start = Axis("column", size + width), chunk.index * size
        total = masked.partial_sum(start + row.index, start - masked.last + column.index, column)
        name = f"bands of {size} rows" if size > 1 else "diagonals"
        rewrites[name] = masked.finish(Rewrite(total, chunked={i: Chunked((chunk, row))}), site)
    return Offer(site.value, rewrites, masked.share_run)
