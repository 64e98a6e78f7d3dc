"""The least time that a region could take, which bounds what a search of it could gain."""

from math import prod

from lumora.compiler.backend import Limits
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.dot_matching import addends
from lumora.compiler.ir.region import Region
from lumora.compiler.search.context import CACHED_WEIGHT_BYTES
from lumora.graph import index as ix
from lumora.graph.index import Sizes


def roofline_seconds(region: Region, sizes: Sizes, is_cold: bool, limits: Limits) -> float:
    """The time of its sums of products, or of reading what no cache holds, if that is longer."""

    def points(x: ex.Expr) -> int:
        return prod(ix.concrete(tuple(axis.extent for axis in ex.axes_of(x)), sizes))

    terms = (term for x in region.exprs if x.op == "sum" for term in addends(x.args[0]))
    flops = sum(2 * points(term) for term in terms if term.op == "mul")
    loads = {x.attr.buffer: points(x) * x.dtype.itemsize for x in region.exprs if x.op == "load"}
    nbytes = {buffer: min(n, buffer.nbytes) for buffer, n in loads.items()}
    if sum(nbytes.values()) <= CACHED_WEIGHT_BYTES:
        nbytes = {buffer: n for buffer, n in nbytes.items() if is_cold and buffer.scope != "data"}
    return max(flops / limits.flops_per_second, sum(nbytes.values()) / limits.bytes_per_second)
