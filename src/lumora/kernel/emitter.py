"""Expressions become loop statements. What depends on the lane variable is a vector."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, Term, Var
from lumora.kernel.loops import Check, Compute, For, If, Place, Reg, Statement, Write
from lumora.kernel.tiles import lane_stride, margins
from lumora.rewrite import expr as ex
from lumora.rewrite.expr import Access, Expr, Loaded


def lane_var(lanes: int) -> Var:
    return Var("lane", 0, lanes - 1)


class Emitter:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.known: dict[Any, Any] = {}  # What the enclosing statements have computed.
        self.numbers = count()

    @contextmanager
    def inside(self, statement: For | If) -> Iterator[None]:
        outer, known = self.body, self.known
        outer.append(statement)
        self.body, self.known = statement.body, dict(known)
        yield
        self.body, self.known = outer, known

    @contextmanager
    def loop(self, turns: Index) -> Iterator[Index]:
        var = Var(f"k{next(self.numbers)}", 0, max(ix.high(turns) - 1, 0))
        with self.inside(For(var, turns, [])):
            yield var.index

    def define(self, op: str, dtype: DType, lanes: int, *args: Reg, attr: Any = None) -> Reg:
        result = Reg(f"v{next(self.numbers)}", dtype, lanes)
        self.body.append(Compute(result, op, args, attr))
        return result

    def update(self, result: Reg, op: str, *args: Reg) -> None:
        self.body.append(Compute(result, op, (result, *args), again=True))

    def value(self, x: Expr, lanes: int) -> Reg:
        """`x` in a register of that many lanes."""
        if (x, lanes) not in self.known:
            if lanes > 1 and lane_var(lanes) not in x.free:
                self.known[x, lanes] = self.define("splat", x.dtype, lanes, self.value(x, 1))
            else:
                self.known[x, lanes] = self._compute(x, lanes)
        return self.known[x, lanes]  # type: ignore[no-any-return]

    def _compute(self, x: Expr, lanes: int) -> Reg:
        if x.op == "const":
            return self.define("const", x.dtype, 1, attr=x.value)
        if x.op == "load":
            place = self.place(x.attr, lanes)
            return (
                self.define("load", x.dtype, lanes, attr=place) if place else self._pack(x, lanes)
            )
        if x.op == "index":
            return self._index(x, lanes)
        if x.op == "holds":
            margin = self.value(_narrow(ex.integer(x.attr)), lanes)
            below = self.value(ex.const(-1, margin.dtype), lanes)
            return self.define("less", x.dtype, lanes, below, margin)
        divisor = ex.as_index(x.args[-1]) if x.op in ("div", "mod") else None
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            if x.op == "mod":
                return self.value(
                    ex.compute("bitand", x.args[0], ex.const(divisor - 1, x.dtype)), lanes
                )
            dividend = self.value(x.args[0], lanes)
            return self.define("shift", x.dtype, lanes, dividend, attr=divisor.bit_length() - 1)
        args = [_narrow(arg) if x.op == "cast" else arg for arg in x.args]
        return self.define(x.op, x.dtype, lanes, *(self.value(arg, lanes) for arg in args))

    def _pack(self, x: Expr, lanes: int) -> Reg:
        scalars = [self.value(ex.substitute(x, {lane_var(lanes): i}), 1) for i in range(lanes)]
        return self.define("pack", x.dtype, lanes, *scalars)

    def _index(self, x: Expr, lanes: int) -> Reg:
        if lanes == 1:
            return self.define("index", x.dtype, 1, attr=self.checked(x.attr))
        step = lane_stride(x.attr, lane_var(lanes))
        if step is None:
            return self._pack(x, lanes)
        first = self.value(ex.substitute(x, {lane_var(lanes): 0}), lanes)
        return self.define(
            "add", x.dtype, lanes, first, self.define("ramp", x.dtype, lanes, attr=step)
        )

    def checked(self, x: Index) -> Index:
        """`x` with a checked variable in place of each index that is loaded."""

        def change(atom: Atom) -> Index:
            if isinstance(atom, Term):
                return ix.TERMS[atom.op](self.checked(atom.left), self.checked(atom.right))
            if isinstance(atom, Loaded) and atom not in self.known:
                self.known[atom] = var = Var(f"k{next(self.numbers)}", atom.low, atom.high)
                self.body.append(Check(var, self.value(atom.value, 1), atom.extent))
            return self.known.get(atom, atom).index  # type: ignore[no-any-return]

        return ix.replace_atoms(x, change) if ex.loaded_values((x,)) else x

    def place(self, access: Access, lanes: int) -> Place | None:
        """Where the access's first lane lies, if the others follow it."""
        offset, limits, lane = access.buffer.offset(access.at), margins(access), lane_var(lanes)
        if lanes > 1 and (
            lane_stride(offset, lane) != 1 or any(lane in ix.free(m) for m in limits)
        ):
            return None
        offset = ix.substitute(offset, {lane: 0})
        return Place(access.buffer, self.checked(offset), tuple(map(self.checked, limits)))

    def write(self, access: Access, value: Reg) -> None:
        if place := self.place(access, value.lanes):
            loaded = [atom for i in access.at for atom in ix.atoms(i) if isinstance(atom, Loaded)]
            self.body.append(Write(place, value, tuple(self.known[atom] for atom in loaded)))
            self.known.pop((ex.load(access), value.lanes), None)
            return
        for i in range(value.lanes):
            one = ex.substitute(ex.load(access), {lane_var(value.lanes): i}).attr
            self.write(one, self.define("lane", value.dtype, 1, value, attr=i))


def _narrow(x: Expr) -> Expr:
    """An index in 32 bits where it fits: 64-bit lanes take twice the registers."""
    fits = x.op == "index" and -(2**30) < ix.low(x.attr) and ix.high(x.attr) < 2**30
    return ex.integer(x.attr, dtypes.int32) if fits else x
