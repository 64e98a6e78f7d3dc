"""Expressions become loop statements. What depends on the lane variable is a vector."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Expr, LoadedIndex
from lumora.compiler.ir.loops import Check, Compute, For, If, Place, Reg, Statement, Write
from lumora.compiler.ir.tiles import lane_stride, margins
from lumora.compiler.target import Dot
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, Term, Var

LINE = 64  # Bytes in a cache line.


def lane_var(lanes: int) -> Var:
    return Var("lane", 0, lanes - 1)


class Emitter:
    def __init__(self, dots: tuple[Dot, ...], has_partial_loads: bool = False) -> None:
        self.dots, self.prefetch = dots, 0
        self.margin_steps = {-1, 0, 1} if has_partial_loads else {0}
        self.body: list[Statement] = []
        # What the enclosing statements have computed, and which indices they have checked.
        self.known: dict[tuple[Expr, object], Reg] = {}
        self.valid: dict[Atom, Atom] = {}
        self.numbers = count()

    @contextmanager
    def inside(self, statement: For | If) -> Iterator[None]:
        outer = self.body, self.known, self.valid
        self.body.append(statement)
        self.body, self.known, self.valid = statement.body, dict(self.known), dict(self.valid)
        yield
        self.body, self.known, self.valid = outer

    @contextmanager
    def loop(self, turns: Index, unroll: int = 0) -> Iterator[Index]:
        var = Var(f"k{next(self.numbers)}", 0, max(ix.high(turns) - 1, 0))
        with self.inside(For(var, turns, [], unroll)):
            yield var.index

    def define(self, op: str, dtype: DType, lanes: int, *args: Reg, attr: Any = None) -> Reg:
        result = Reg(f"v{next(self.numbers)}", dtype, lanes)
        self.body.append(Compute(result, op, args, attr))
        return result

    def update(self, result: Reg, op: str, *args: Reg, attr: Any = None) -> None:
        self.body.append(Compute(result, op, (result, *args), attr, again=True))

    def value(self, x: Expr, lanes: int) -> Reg:
        """`x` in a register of that many lanes."""
        if (x, lanes) not in self.known:
            if lanes > 1 and lane_var(lanes) not in x.free:
                self.known[x, lanes] = self.define("splat", x.dtype, lanes, self.value(x, 1))
            else:
                self.known[x, lanes] = self._compute(x, lanes)
        return self.known[x, lanes]

    def _compute(self, x: Expr, lanes: int) -> Reg:
        if x.op == "const":
            return self.define("const", x.dtype, 1, attr=x.value)
        if x.op == "load":
            if place := self.place(x.attr, lanes):
                return self.define("load", x.dtype, lanes, attr=place)
            return self._pack(x, lanes)
        if x.op == "index":
            return self._index(x, lanes)
        if x.op == "holds":
            margin = self.value(_narrow(ex.integer(x.attr)), lanes)
            below = self.value(ex.const(-1, margin.dtype), lanes)
            return self.define("less", x.dtype, lanes, below, margin)
        if x.op == "sum":
            return self._sum(x, lanes)
        if x.op in ("div", "mod") and (shift := ex.shift_of(x.args[1])) is not None:
            if x.op == "div":
                whole = self.value(x.args[0], lanes)
                return self.define("shift", x.dtype, lanes, whole, attr=shift)
            mask = ex.const(2**shift - 1, x.dtype)
            return self.value(ex.compute("bitand", x.args[0], mask), lanes)
        args = [_narrow(arg) if x.op == "cast" else arg for arg in x.args]
        return self.define(x.op, x.dtype, lanes, *(self.value(arg, lanes) for arg in args))

    def _sum(self, x: Expr, lanes: int) -> Reg:
        """A short sum that no instruction covers here, as in a loop's scalar tail."""
        total = self.define("splat", x.dtype, lanes, self.value(ex.const(0, x.dtype), 1))
        with self.loop(x.attr[0].extent) as turn:
            term = ex.substitute(x.args[0], {x.attr[0]: turn})
            self.update(total, "add", self.value(term, lanes))
        return total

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
        ramp = self.define("ramp", x.dtype, lanes, attr=step)
        return self.define("add", x.dtype, lanes, first, ramp)

    def checked(self, x: Index) -> Index:
        """`x` with a checked variable in place of each index that is loaded."""

        def change(atom: Atom) -> Index:
            if isinstance(atom, Term):
                return ix.TERMS[atom.op](self.checked(atom.left), self.checked(atom.right))
            if isinstance(atom, LoadedIndex) and atom not in self.valid:
                self.valid[atom] = var = Var(f"k{next(self.numbers)}", atom.low, atom.high)
                self.body.append(Check(var, self.value(atom.value, 1), atom.extent))
            return self.valid.get(atom, atom).index

        return ix.replace_atoms(x, change) if ex.loaded_values((x,)) else x

    def place(self, access: Access, lanes: int) -> Place | None:
        """Where the access's first lane lies, if the others follow it."""
        offset, limits, lane = access.buffer.offset(access.at), margins(access), lane_var(lanes)
        steps = {lane_stride(margin, lane) for margin in limits}
        if lanes > 1 and (lane_stride(offset, lane) != 1 or not steps <= self.margin_steps):
            return None
        offset = ix.substitute(offset, {lane: 0})
        starts_line = ix.parts(offset)[1] * access.buffer.dtype.itemsize % LINE == 0
        ahead = self.prefetch * (starts_line and access.buffer.scope == "state")
        return Place(access.buffer, self.checked(offset), tuple(map(self.checked, limits)), ahead)

    def write(self, access: Access, value: Reg) -> None:
        if place := self.place(access, value.lanes):
            loaded = [
                atom for i in access.at for atom in ix.atoms(i) if isinstance(atom, LoadedIndex)
            ]
            for atom in loaded:  # The offset lacks one along an axis of size 1.
                self.checked(atom.index)
            self.body.append(Write(place, value, tuple(self.valid[atom] for atom in loaded)))
            self.known.pop((ex.load(access), value.lanes), None)
            return
        for i in range(value.lanes):
            one = ex.substitute(ex.load(access), {lane_var(value.lanes): i}).attr
            self.write(one, self.define("lane", value.dtype, 1, value, attr=i))


def _narrow(x: Expr) -> Expr:
    """An index in 32 bits where it fits: 64-bit lanes take twice the registers."""
    fits = x.op == "index" and max(-ix.low(x.attr), ix.high(x.attr)) < 2**30
    return ex.integer(x.attr, dtypes.int32) if fits else x
