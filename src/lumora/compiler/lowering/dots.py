"""Emits inline sums as dot instructions, interleaved over a whole register tile."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

from lumora.compiler.ir import dot_matching, tiles
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.loops import Place, Reg
from lumora.compiler.lowering.emitter import Emitter
from lumora.compiler.target import Dot
from lumora.graph.dtypes import DType, int32
from lumora.graph.index import Var


def emit_dots(
    out: Emitter, roots: list[Expr], lanes: int, unroll: int, accumulators: Mapping[Expr, Reg]
) -> set[Expr]:
    """Computes the sums under `roots` that an instruction covers. `out` then knows their values.

    A sum with one of `accumulators` may be added straight to it instead. Those are returned.
    """
    added: set[Expr] = set()
    lane = tiles.lane_var(lanes)
    # Sums with the same instruction and axis share one loop.
    groups = defaultdict[tuple[Dot, Axis], dict[Expr, list[tuple[Expr, Expr]]]](dict)
    parts = ex.walk(roots, into=lambda x: x.op != "sum")
    for x in parts:
        found = dot_matching.match_inline(x, out.dots)
        if found and all(_is_vectorised(*term, found.dot, lane) for term in found.terms):
            groups[found.dot, x.attr[0]][x] = found.terms
    for (dot, axis), sums in groups.items():
        # Floats would be summed in another order, and narrow sums would overflow.
        if is_exact := dot.total == int32 and not dot.limit:
            added |= sums.keys() & accumulators.keys()
        offsets = _offsets(parts, roots, sums.keys(), lane) if is_exact else {}
        starts = {x: offsets[x][1] if x in offsets else ex.const(0, dot.total) for x in sums}
        totals = {x: accumulators[x] if x in added else out.splat(starts[x], lanes) for x in sums}
        # Each sum's first term comes first, so that neighbouring instructions are independent.
        numbered = [(n, x, term) for x, terms in sums.items() for n, term in enumerate(terms)]
        numbered.sort(key=lambda item: item[0])
        steps = (axis.high + 1) // dot.group
        copies = unroll if steps % unroll == 0 else 1
        with out.loop(steps // copies) as i:
            for copy in range(copies):
                at = {axis: (i * copies + copy) * dot.group, lane: 0}
                for _, x, (weight, shared) in numbered:
                    weights = _weight_groups(out, ex.substitute(weight, at), dot, lanes)
                    word = _broadcast_word(out, ex.substitute(shared, at), lanes)
                    out.update(totals[x], "dot", weights, word, attr=dot.name)
        for x, total in totals.items():
            if dot.limit:
                out.update(total, "dot", attr=f"{dot.name}_finish")
            if x not in added:
                out.known[offsets[x][0] if x in offsets else x, lanes] = total
    return added


def _offsets(
    parts: Sequence[Expr], roots: list[Expr], sums: Set[Expr], lane: Var
) -> dict[Expr, tuple[Expr, Expr]]:
    """For each sum whose one reader adds a value that all lanes share: that reader and that value.

    Such a sum starts from the value, which saves the addition.
    """
    readers = Counter([*roots, *(arg for x in parts for arg in x.args)])
    return {
        total: (x, other)
        for x in parts
        if x.op == "add"
        for total, other in (x.args, x.args[::-1])
        if total in sums and readers[total] == 1 and lane not in other.free
    }


def _is_vectorised(weight: Expr, shared: Expr, dot: Dot, lane: Var) -> bool:
    """Whether the lanes' groups of weights are adjacent, and all multiply the same inputs."""
    buffer, at, _ = dot_matching.field_source(weight).attr
    return tiles.lane_stride(buffer.offset(at), lane) == dot.group and lane not in shared.free


def _weight_groups(out: Emitter, weight: Expr, dot: Dot, lanes: int) -> Reg:
    """`weight` and the elements that follow it in memory: one group for each lane."""
    width = lanes * dot.group

    def unpack(x: Expr) -> Reg:
        key = x, "grouped"
        if key not in out.known:
            if x.op == "load":
                out.known[key] = _load(out, x, x.dtype, width)
            elif x.op == "bitcast":
                out.known[key] = out.define(x.op, x.dtype, width, unpack(x.args[0]))
            elif x.op in ("bitand", "add"):
                out.known[key] = out.combine(x.op, unpack(x.args[0]), out.value(x.args[1], width))
            else:
                shift = ex.exact_log2(x.args[1])
                out.known[key] = out.define("shift", x.dtype, width, unpack(x.args[0]), attr=shift)
        return out.known[key]

    if weight.dtype == dot.weight:
        return unpack(weight)
    if (weight, dot) not in out.known:
        out.known[weight, dot] = out.define("cast", dot.weight, width, unpack(weight))
    return out.known[weight, dot]


def _load(out: Emitter, load: Expr, dtype: DType, lanes: int) -> Reg:
    """Reads that many elements of `dtype`, starting at the address of `load`."""
    buffer, offset = load.attr.buffer, load.attr.buffer.offset(load.attr.at)
    place = out.prefetching(Place(buffer, out.checked(offset)))
    return out.define("load", dtype, lanes, attr=place)


def _broadcast_word(out: Emitter, load: Expr, lanes: int) -> Reg:
    """The four bytes that start at `load`, in every lane."""
    if (load, "word") not in out.known:
        out.known[load, "word"] = out.define("splat", int32, lanes, _load(out, load, int32, 1))
    return out.known[load, "word"]
