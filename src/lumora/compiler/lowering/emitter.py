"""Emits loop-IR statements for expressions, computing each common subexpression once.

An expression that depends on the lane variable becomes a vector. CPUs and GPUs both use this.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir import loops
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Expr, LoadedIndex
from lumora.compiler.ir.loops import Compute, For, If, Place, Reg
from lumora.compiler.ir.tiles import (
    RegisterTile,
    access_at,
    is_shuffled,
    lane_stride,
    lane_var,
    loads,
)
from lumora.compiler.target import CACHE_LINE_BYTES, Dot
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, NonlinearAtom, Var


class Emitter:
    """With `has_masked_loads`, a vector may be loaded while only some lanes are in bounds.

    With `has_horner`, each step of a polynomial is one fused multiply-add.

    With `loops_over_lanes`, a vector whose lanes have long addresses is filled by a loop.
    """

    def __init__(
        self,
        dots: tuple[Dot, ...] = (),
        has_masked_loads: bool = False,
        has_horner: bool = False,
        loops_over_lanes: bool = False,
    ) -> None:
        self._has_horner, self._loops_over_lanes = has_horner, loops_over_lanes
        self.dots, self._margin_strides = dots, {-1, 0, 1} if has_masked_loads else {0}
        self.tile = RegisterTile()  # The current stage's, which says how it loads.
        self.partial = 0  # If set, vectors have only this many lanes that count.
        self.body: list[loops.Statement] = []
        # What the enclosing statements have computed, by expression and form (usually its lanes).
        self.known: dict[tuple[Expr, object], Reg] = {}
        self._checked: dict[Atom, Atom] = {}  # The variable that holds each checked index.
        self.numbers = count()

    @contextmanager
    def inside(self, statement: For | If) -> Iterator[None]:
        """Emits into the body of `statement`. What is computed there is forgotten afterwards."""
        outer = self.body, self.known, self._checked
        self.body.append(statement)
        self.body, self.known, self._checked = statement.body, {**self.known}, {**self._checked}
        yield
        self.body, self.known, self._checked = outer

    @contextmanager
    def loop(self, iterations: Index, unroll: int = 0) -> Iterator[Index]:
        var = Var(f"k{next(self.numbers)}", 0, max(ix.high(iterations) - 1, 0))
        with self.inside(For(var, iterations, [], unroll)):
            yield var.index

    @contextmanager
    def first_lanes(self, count: int) -> Iterator[None]:
        """Within it, memory is touched only for that many lanes of a vector. 0 means all."""
        outer, self.partial = self.partial, count
        yield
        self.partial = outer

    def unrolled(self, iterations: int) -> AbstractContextManager[Index]:
        return self.loop(iterations, iterations)

    def scope(self) -> AbstractContextManager[Index]:
        """A loop of one iteration, so that no load in it is reused after a later store."""
        return self.loop(1)

    def forget_loads(self) -> None:
        """What is needed again is loaded again, and holds no register until then."""
        self.known = {key: x for key, x in self.known.items() if not loads(key[0])}
        self.call("forget")

    def define(self, op: str, dtype: DType, lanes: int, *args: Reg, attr: Any = None) -> Reg:
        result = Reg(f"v{next(self.numbers)}", dtype, lanes)
        self.body.append(Compute(result, op, args, attr))
        return result

    def update(self, result: Reg, op: str, *args: Reg, attr: Any = None) -> None:
        self.body.append(Compute(result, op, (result, *args), attr, overwrites=True))

    def call(
        self, name: str, *constants: int | DType, args: tuple[Reg | Place | Buffer, ...] = ()
    ) -> None:
        self.body.append(loops.Intrinsic(name, args, constants))

    def splat(self, scalar: Expr, lanes: int) -> Reg:
        """`scalar` in every lane of a new register, which `update` may then change."""
        return self.define("splat", scalar.dtype, lanes, self.value(scalar, 1))

    def combine(self, op: str, total: Reg, part: Reg) -> Reg:
        """Merges two partial results of a reduction, in the type of `total`."""
        if part.dtype != total.dtype:
            part = self.define("cast", total.dtype, total.lanes, part)
        return self.define(op, total.dtype, total.lanes, total, part)

    def value(self, x: Expr, lanes: int) -> Reg:
        """`x` in a register of that many lanes."""
        if found := self.known.get((x, lanes)):
            return found
        is_uniform = lanes > 1 and lane_var(lanes) not in x.free
        form = (lanes, self.partial) if self.partial and lanes > 1 and not is_uniform else lanes
        if (x, form) not in self.known:
            self.known[x, form] = self.splat(x, lanes) if is_uniform else self._compute(x, lanes)
        return self.known[x, form]

    def _compute(self, x: Expr, lanes: int) -> Reg:
        if x.op == "const":
            return self.define("const", x.dtype, 1, attr=x.value)
        if x.op == "load":
            if place := self.place(x.attr, lanes):
                if x.attr.buffer.scope == "local":  # Reading on into other scratch is harmless.
                    place = place._replace(lanes=0)
                return self.define("load", x.dtype, lanes, attr=place)
            return self._strided(x, lanes) or self._lane_by_lane(x, lanes)
        if x.op == "index":
            return self._index(x, lanes)
        if x.op == "holds":
            margin = self.value(_narrow(ex.integer(x.attr)), lanes)
            minus_one = self.value(ex.const(-1, margin.dtype), lanes)
            return self.define("less", x.dtype, lanes, minus_one, margin)
        if x.op == "sum":  # An inline sum that no dot instruction covers here, as in a scalar tail.
            total = self.splat(ex.const(0, x.dtype), lanes)
            with self.loop(x.attr[0].extent) as i:
                term = ex.substitute(x.args[0], {x.attr[0]: i})
                self.update(total, "add", self.value(term, lanes))
            return total
        if self._has_horner and _is_horner_step(x):
            operands = (self.value(arg, lanes) for arg in (*x.args[0].args, x.args[1]))
            return self.define("horner", x.dtype, lanes, *operands)
        shift = ex.exact_log2(x.args[-1])
        if x.op == "div" and shift is not None:
            return self.define("shift", x.dtype, lanes, self.value(x.args[0], lanes), attr=shift)
        if x.op == "mod" and shift is not None:
            mask = ex.const(2**shift - 1, x.dtype)
            return self.value(ex.compute("bitand", x.args[0], mask), lanes)
        args = [_narrow(arg) if x.op == "cast" else arg for arg in x.args]
        return self.define(x.op, x.dtype, lanes, *(self.value(arg, lanes) for arg in args))

    def _lane_by_lane(self, x: Expr, lanes: int) -> Reg:
        if self._loops_over_lanes and _has_long_address(x, lane_var(lanes)):
            vector = self.splat(ex.const(0, x.dtype), lanes)
            with self.loop(lanes) as i:
                own_lane = {lane_var(lanes): ix.least(i, (self.partial or lanes) - 1)}
                self.update(vector, "set_lane", self.value(ex.substitute(x, own_lane), 1), attr=i)
            return vector
        own = [min(i, (self.partial or lanes) - 1) for i in range(lanes)]
        scalars = [self.value(ex.substitute(x, {lane_var(lanes): i}), 1) for i in own]
        return self.define("pack", x.dtype, lanes, *scalars)

    def _strided(self, x: Expr, lanes: int) -> Reg | None:
        """Loads the span of a vector with a small stride, and shuffles its lanes together."""
        (buffer, at, _), lane = x.attr, lane_var(lanes)
        step = lane_stride(buffer.offset(at), lane)
        if not (self.tile.has_masks and step and is_shuffled(x.attr, step)):
            return None
        wanted = [step * min(i, (self.partial or lanes) - 1) for i in range(lanes)]
        if wanted[-1] < lanes:
            return None
        first, result = self.checked(ix.substitute(buffer.offset(at), {lane: 0})), None
        for start in range(0, wanted[-1] + 1, lanes):
            start = min(start, wanted[-1] + 1 - lanes)  # The last load ends with the span.
            part = self.define("load", x.dtype, lanes, attr=Place(buffer, first + start))
            if result is None:
                result, places = part, [min(n, lanes - 1) for n in wanted]
                continue
            is_new = [0 <= n - start < lanes for n in wanted]
            order = [lanes + n - start if is_new[i] else places[i] for i, n in enumerate(wanted)]
            result = self.define("shuffle_two", x.dtype, lanes, result, part, attr=tuple(order))
            places = list(range(lanes))
        return result

    def _index(self, x: Expr, lanes: int) -> Reg:
        if lanes == 1:
            return self.define("index", x.dtype, 1, attr=self.checked(x.attr))
        step = lane_stride(x.attr, lane_var(lanes))
        if step is None:
            return self._lane_by_lane(x, lanes)
        first = self.value(ex.substitute(x, {lane_var(lanes): 0}), lanes)
        return self.combine("add", first, self.define("ramp", x.dtype, lanes, attr=step))

    def checked(self, x: Index) -> Index:
        """`x` with a bounds-checked variable in place of each index that is loaded from data."""

        def check(atom: Atom) -> Index:
            if isinstance(atom, NonlinearAtom):
                return ix.NONLINEAR_OPS[atom.op](self.checked(atom.left), self.checked(atom.right))
            if isinstance(atom, LoadedIndex) and atom not in self._checked:
                self._checked[atom] = var = Var(f"k{next(self.numbers)}", atom.low, atom.high)
                self.body.append(loops.Check(var, self.value(atom.value, 1), atom.extent))
            return self._checked.get(atom, atom).index

        return ix.replace_atoms(x, check) if ex.loaded_values((x,)) else x

    def place(self, access: Access, lanes: int) -> Place | None:
        """The address of the access's first lane, if one instruction can move all the lanes."""
        buffer, lane, margins = access.buffer, lane_var(lanes), access.margins
        offset, partial = buffer.offset(access.at), self.partial if lanes > 1 else 0
        if (
            partial > 1 and lane_stride(offset, lane) is None
        ):  # The lanes that count may be adjacent.
            counted = Var("counted", 0, partial - 1)
            offset = buffer.offset(access_at(access, {lane: counted.index}).at)
            offset = ix.substitute(offset, {counted: lane.index})
        can_mask = {lane_stride(margin, lane) for margin in margins} <= self._margin_strides
        if lanes > 1 and not (can_mask and lane_stride(offset, lane) == 1):
            return None
        offset = ix.substitute(offset, {lane: 0})
        margins = [*map(self.checked, margins)]
        return self.prefetching(Place(buffer, self.checked(offset), tuple(margins), lanes=partial))

    def prefetching(self, place: Place) -> Place:
        """`place` with the stage's prefetch. Of the loads from one cache line, only one has it."""
        buffer, tile = place.buffer, self.tile
        if ix.parts(place.offset)[1] * buffer.dtype.itemsize % CACHE_LINE_BYTES:
            return place
        if buffer.scope == "state":
            return place._replace(prefetch=tile.prefetch)
        if buffer.panel:
            return place._replace(prefetch=tile.weight_prefetch, non_temporal=tile.non_temporal)
        return place

    def write(self, access: Access, value: Reg) -> None:
        if place := self.place(access, value.lanes):
            loaded = [x for i in access.at for x in ix.atoms(i) if isinstance(x, LoadedIndex)]
            for atom in loaded:  # An index along an axis of size 1 is not part of the offset.
                self.checked(atom.index)
            self.body.append(loops.Write(place, value, tuple(self._checked[x] for x in loaded)))
            for form in (value.lanes, (value.lanes, self.partial)):
                self.known.pop((ex.load(access), form), None)
            return
        for i in range(self.partial or value.lanes):
            element = access_at(access, {lane_var(value.lanes): i})
            self.write(element, self.define("lane", value.dtype, 1, value, attr=i))


def _has_long_address(x: Expr, lane: Var) -> bool:
    """Whether each lane divides by a dynamic size, or checks several indices from data.

    Then a loop costs little more, and the C compiler is spared a copy of that code for each lane.
    """
    indices = x.attr.at if x.op == "load" else (x.attr,)
    atoms = {atom for index in indices for atom in ix.atoms(index) if lane in atom.free}
    divisors = [a.right for a in atoms if isinstance(a, NonlinearAtom) and a.op in ("//", "%")]
    return any(map(ix.free, divisors)) or sum(isinstance(a, LoadedIndex) for a in atoms) > 1


def _is_horner_step(x: Expr) -> bool:
    """Whether it is `(p * t + a) * t + b` in float32, for constants `a` and `b`.

    A lone `t * a + b` is left as it is written, since it may be a position that is then rounded.
    """

    def factors(y: Expr) -> tuple[Expr, ...]:
        is_step = y.op == "add" and y.args[0].op == "mul" and y.args[1].op == "const"
        return y.args[0].args if is_step and y.dtype == dtypes.float32 else ()

    return bool(factors(x)) and factors(x)[1] in factors(factors(x)[0])


def _narrow(x: Expr) -> Expr:
    """An index in 32 bits where it fits: 64-bit lanes take twice the registers."""
    fits = x.op == "index" and max(-ix.low(x.attr), ix.high(x.attr)) < 2**30
    return ex.integer(x.attr, dtypes.int32) if fits else x
