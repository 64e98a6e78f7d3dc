"""Short sums as dot instructions, for a whole register tile in step."""

from collections.abc import Sequence

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.loops import Place, Reg
from lumora.compiler.ir.tiles import lane_stride
from lumora.compiler.lowering.emitter import Emitter, lane_var
from lumora.compiler.target import Dot
from lumora.compiler.tiling.instructions import in_registers, source
from lumora.graph import dtypes
from lumora.graph import index as ix

UNROLL = 4


def emit_dots(out: Emitter, roots: Sequence[Expr], lanes: int) -> None:
    """Compute the sums under `roots` that an instruction covers. `out` then knows their values."""
    lane, alike = lane_var(lanes), dict[tuple[Dot, ex.Axis], dict[Expr, list[tuple[Expr, Expr]]]]()
    for x in ex.walk(roots, lambda x: x.op != "sum") if lanes > 1 else ():
        found = in_registers(x, out.dots)
        if found and all(_suits(*term, found.dot, lane) for term in found.terms):
            alike.setdefault((found.dot, x.attr[0]), {})[x] = found.terms
    for (dot, axis), sums in alike.items():
        zero = out.value(ex.const(0, dot.total), 1)
        totals = {x: out.define("splat", dot.total, lanes, zero) for x in sums}
        steps = (axis.high + 1) // dot.group
        unroll = UNROLL if steps % UNROLL == 0 else 1
        with out.loop(steps // unroll) as turn:
            for step in range(unroll):
                at = {axis: (turn * unroll + step) * dot.group, lane: 0}
                for i in range(max(map(len, sums.values()))):
                    for x, (a, b) in ((x, terms[i]) for x, terms in sums.items() if terms[i:]):
                        weight = _grouped(out, ex.substitute(a, at), dot, lanes)
                        shared = _word(out, ex.substitute(b, at), lanes)
                        out.update(totals[x], "dot", weight, shared, attr=dot.name)
        for x, total in totals.items():
            if dot.limit:
                out.update(total, "dot", attr=f"{dot.name}_finish")
            out.known[x, lanes] = total


def _suits(weight: Expr, shared: Expr, dot: Dot, lane: ix.Var) -> bool:
    """Whether the lanes' groups of weights lie side by side, and all meet the same group."""
    buffer, at, _ = source(weight).attr
    return lane_stride(buffer.offset(at), lane) == dot.group and lane not in shared.free


def _grouped(out: Emitter, x: Expr, dot: Dot, lanes: int) -> Reg:
    """`x` and the elements that follow it in memory: a group for each lane."""

    def field(x: Expr) -> Reg:
        key, width = (x, "grouped"), lanes * dot.group
        if key not in out.known:
            if x.op == "load":
                out.known[key] = out.define("load", x.dtype, width, attr=_place(out, x))
            elif x.op == "bitand":
                bits, mask = field(x.args[0]), out.value(x.args[1], width)
                out.known[key] = out.define(x.op, x.dtype, width, bits, mask)
            else:
                shift = ex.shift_of(x.args[1])
                out.known[key] = out.define("shift", x.dtype, width, field(x.args[0]), attr=shift)
        return out.known[key]

    if (x, dot) not in out.known:
        narrow = field(x)
        is_ready, width = narrow.dtype == dot.weight, narrow.lanes
        out.known[x, dot] = narrow if is_ready else out.define("cast", dot.weight, width, narrow)
    return out.known[x, dot]


def _place(out: Emitter, x: Expr) -> Place:
    return Place(x.attr.buffer, out.checked(x.attr.buffer.offset(x.attr.at)))


def _word(out: Emitter, x: Expr, lanes: int) -> Reg:
    """The four bytes from `x` on, in every lane."""
    if (x, "word") not in out.known:
        word = out.define("load", dtypes.int32, 1, attr=_place(out, x))
        out.known[x, "word"] = out.define("splat", dtypes.int32, lanes, word)
    return out.known[x, "word"]
