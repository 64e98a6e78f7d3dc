"""The scalar IR: expressions over named axes.

This is index notation, as in Halide or TVM: `out[i, j] = sum[k](a[i, k] * b[k, j])`. Views have
become arithmetic on indices. Expressions are hash-consed, so equal ones are one object.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from math import prod
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from lumora.compiler.ir.buffers import Access
from lumora.graph import dtypes, interpreter
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, Shape, Var


class Axis(Var):
    """A loop variable that runs from 0 to `extent - 1`."""

    __slots__ = ("extent",)

    def __init__(self, name: str, extent: Index) -> None:
        super().__init__(name, 0, max(ix.high(extent) - 1, 0), f"{name}<{ix.key(extent)}")
        self.extent = extent

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.name, self.extent)


Axes: TypeAlias = Sequence[Axis]


class LoadedIndex(Atom):
    """An index that is computed from data, as in a gather.

    Negative values count from the end. One that is out of bounds makes the call raise `IndexError`.
    """

    __slots__ = ("extent", "value")

    def __init__(self, value: Expr, extent: Index) -> None:
        key = f"@{value.digest}<{ix.key(extent)}"
        super().__init__(key, 0, max(ix.high(extent) - 1, 1), value.free | ix.free(extent))
        self.value, self.extent = value, extent

    @property
    def identity(self) -> tuple[Any, ...]:
        """The key has only the names of dynamic sizes, whose bounds may differ between programs."""
        return *super().identity, self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return LoadedIndex(substitute(self.value, values), ix.substitute(self.extent, values)).index


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A scalar expression. `free` holds the variables that it depends on. `op` is one of:

    an elementwise primitive, `neg`, `abs`
    const            `attr` is the value's bytes
    load             `attr` is an `Access`
    index            the value of the `Index` in `attr`
    holds            the boolean `attr >= 0`, for an `Index`
    sum, max, prod   a reduction of `args[0]` over the axes in `attr`
    run, prev        in an online sum, the maximum of `args[0]` after and before the current
                     block, but at least `args[1]`

    A sum with a second argument is online: after each block, `total = total * args[1] + block`.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    attr: Any
    free: frozenset[Var]

    @cached_property
    def indices(self) -> Shape:
        """The `Index`es in `attr`: a load's position, or a reduction's extents."""
        return _indices(self.op, self.attr)

    @cached_property
    def parts(self) -> tuple[Expr, ...]:
        """The arguments, and the expressions inside indices."""
        return self.args + loaded_values(self.indices)

    @cached_property
    def digest(self) -> str:
        """A hash of the structure that is the same in every process."""
        place = (self.attr.buffer, self.attr.guarded) if self.op == "load" else self.attr
        parts = [x.digest for x in self.args], [*map(ix.key, self.indices)]
        text = repr((self.op, self.dtype.name, place, parts))
        return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()

    @cached_property
    def value(self) -> Any:
        """A constant's value, or None for any other expression."""
        return dtypes.from_bytes(self.attr, self.dtype) if self.op == "const" else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling goes through `make`, so that equal expressions stay one object.
        return make, (self.op, self.args, self.dtype, self.attr)

    def __repr__(self) -> str:
        return show([self])


MAX_SUM_TERMS = 4096  # One accumulator adds no more terms in a row, to bound the rounding error.
REDUCTIONS = ("sum", "max", "prod")
TRANSCENDENTALS = ("exp2", "log2", "sin")  # Each takes tens of instructions.
RUNNING = ("run", "prev")  # An online sum's maximum after, and before, the current block.
# Arithmetic on larger integers is not folded into an index, which is computed in 64 bits.
_MAX_FOLDED = (1 << 40) - 1
_interned: WeakValueDictionary[Any, Expr] = WeakValueDictionary()


def _indices(op: str, attr: Any) -> Shape:
    if op in REDUCTIONS:
        return tuple(axis.extent for axis in attr)
    if op == "load":
        return attr.at
    return (attr,) if op in ("index", "holds") else ()


def loaded_values(index: Shape) -> tuple[Expr, ...]:
    """The expressions that the data-dependent parts of `index` are computed from."""
    return tuple(atom.value for x in index for atom in ix.atoms(x) if isinstance(atom, LoadedIndex))


def make(op: str, args: tuple[Expr, ...], dtype: DType, attr: Any = None) -> Expr:
    """The expression with these fields, not simplified. `compute` simplifies."""
    key = (op, args, dtype, attr)
    if (expr := _interned.get(key)) is None:
        free = frozenset[Var]().union(*(x.free for x in args))
        free = free.difference(attr) if op in REDUCTIONS else free
        free = free.union(*map(ix.free, _indices(op, attr)))
        expr = _interned[key] = Expr(op, args, dtype, attr, free)
    return expr


def const(value: Any, dtype: DType) -> Expr:
    return make("const", (), dtype, np.array(value, dtype).tobytes())


TRUE, FALSE = const(True, dtypes.bool_), const(False, dtypes.bool_)


@lru_cache(maxsize=1 << 12)
def load(access: Access) -> Expr:
    return make("load", (), access.buffer.dtype, access)


def integer(value: Index, dtype: DType = dtypes.int64) -> Expr:
    """The value of an `Index` as an expression."""
    return const(value, dtype) if isinstance(value, int) else make("index", (), dtype, value)


def is_nonnegative(margin: Index) -> Expr:
    """The condition `margin >= 0`, which is a constant if the bounds of `margin` decide it."""
    if ix.low(margin) >= 0 or ix.high(margin) < 0:
        return const(ix.low(margin) >= 0, dtypes.bool_)
    return make("holds", (), dtypes.bool_, margin)


def as_index(x: Expr) -> Index | None:
    """`x` as an `Index`, if it is an integer constant or depends only on positions."""
    if x.op == "const" and x.dtype in dtypes.INTEGERS:
        return int(x.value)
    return x.attr if x.op == "index" else None


def exact_log2(x: Expr) -> int | None:
    """n, if `x` is the integer 2 ** n."""
    n = as_index(x)
    return n.bit_length() - 1 if isinstance(n, int) and n > 0 and n.bit_count() == 1 else None


@lru_cache(maxsize=1 << 14)
def compute(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """An elementwise operation, simplified. No simplification changes a bit of the result."""
    dtype = dtype or (dtypes.bool_ if op == "less" else args[-1].dtype)
    if all(x.op == "const" for x in args) and op in (*interpreter.ARITHMETIC, "cast", "bitcast"):
        with np.errstate(all="ignore"):
            return const(interpreter.apply(op, [np.asarray(x.value) for x in args], dtype), dtype)
    if op in ("add", "mul", "bitand") and args[0].op == "const":
        args = args[::-1]  # A constant goes on the right.
    return _fold_indices(op, args, dtype) or _simplify(op, args, dtype) or make(op, args, dtype)


def negation(condition: Expr) -> Expr:
    return compute("select", condition, FALSE, TRUE)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(partial(compute, "bitand"), conditions, TRUE)


def _simplify(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """Peephole rules. None if none applies."""
    first, last = args[0], args[-1]
    match op:
        case "select" if first.op == "const" or args[1] is last:
            return args[1] if first.value else last
        case "select" if first.op == "holds" and dtype == dtypes.bool_:
            is_negation = (args[1].value, last.value) == (False, True)
            return is_nonnegative(-first.attr - 1) if is_negation else None
        case "cast" if first.op == "select" and None not in map(as_index, first.args[1:]):
            # Casting the branches lets positions stay in 32-bit lanes.
            branches = (compute("cast", x, dtype=dtype) for x in first.args[1:])
            return compute("select", first.args[0], *branches)
        case "cast" if first.op == "cast" and first.dtype in dtypes.FLOATS:
            is_round_trip = dtype in dtypes.HALVES and first.args[0].dtype == dtype
            return first.args[0] if is_round_trip else None
        case "bitand" if dtype == dtypes.bool_ and last.op == "const":
            return first if last.value else last
        case "div" if dtype in dtypes.FLOATS and _has_exact_reciprocal(last):
            return compute("mul", first, const(1 / last.value, dtype))
        case "mul" | "div" if last.value == 1:
            return first
        case "mul" if last.value == -1 and dtype in dtypes.FLOATS:
            return make("neg", (first,), dtype)
        case "bitcast" if first.op == "bitand" and dtype in dtypes.FLOATS:
            bits, mask = first.args
            clears_sign = mask.value == 2 ** (8 * dtype.itemsize - 1) - 1
            if clears_sign and bits.op == "bitcast" and bits.args[0].dtype == dtype:
                return make("abs", bits.args, dtype)
    return None


def is_moderate(constant: Expr) -> bool:
    """Whether a constant and its reciprocal are both well inside float32's normal range."""
    return bool(1e-30 < abs(constant.value) < 1e30)


def _has_exact_reciprocal(x: Expr) -> bool:
    return x.op == "const" and abs(np.frexp(x.value)[0]) == 0.5 and is_moderate(x)


def _fold_indices(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """Arithmetic on positions as an `Index`, whose bounds are known. None if it cannot be one."""
    a, b = as_index(args[0]), as_index(args[-1])
    if a is None or b is None or ix.length([a, b]) > ix.MAX_INDEX_ATOMS:
        return None
    if max(-ix.low(a), ix.high(a), -ix.low(b), ix.high(b)) > _MAX_FOLDED:
        return None
    if op == "less":
        return is_nonnegative(b - a - 1)
    if op == "cast" and dtype in dtypes.INTEGERS:
        result = a
    elif op == "add":
        result = a + b
    elif op == "mul" and (isinstance(a, int) or isinstance(b, int)):
        result = a * b
    elif op in ("div", "mod") and isinstance(b, int) and b > 0:
        result = a // b if op == "div" else a % b
    else:
        return None
    limits = np.iinfo(dtype)
    fits = limits.min <= ix.low(result) and ix.high(result) <= limits.max
    return integer(result, dtype) if fits else None


def with_args(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments, simplified if it is elementwise."""
    if args == x.args:
        return x
    if x.op in REDUCTIONS or (x.attr and any(arg.op != "const" for arg in args)):
        return make(x.op, args, x.dtype, x.attr)
    return compute(x.op, *args, dtype=x.dtype)


def walk(roots: Iterable[Expr], into: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """The expressions under `roots` in topological order. Only those `into` accepts are entered."""
    if into is None:
        return list(_everything_under(*roots))
    done: dict[Expr, None] = {}
    _walk(roots, into, done)
    return list(done)


@lru_cache(maxsize=1 << 8)  # Each schedule that is priced walks much the same expressions.
def _everything_under(*roots: Expr) -> tuple[Expr, ...]:
    done: dict[Expr, None] = {}
    _walk(roots, None, done)
    return tuple(done)


# This and `_replace` are not closures, because a recursive closure is a reference cycle.
def _walk(
    exprs: Iterable[Expr], into: Callable[[Expr], bool] | None, done: dict[Expr, None]
) -> None:
    for x in exprs:
        if x not in done:
            if (into is None or into(x)) and x.parts:
                _walk(x.parts, into, done)
            done[x] = None


def reductions(roots: Iterable[Expr]) -> list[Expr]:
    """Every reduction under `roots`, inner ones first."""
    return [x for x in walk(roots) if x.op in REDUCTIONS]


def containing(exprs: Iterable[Expr], ops: Sequence[str]) -> set[Expr]:
    """Those of `exprs`, in topological order, that are one of `ops` or are computed from one."""
    found: set[Expr] = set()
    for x in exprs:
        if x.op in ops or not found.isdisjoint(x.args):
            found.add(x)
    return found


def replace_outermost(root: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """`root` with each outermost expression for which `change` gives another replaced by it."""
    return _replace(root, change, {})


def _replace(x: Expr, change: Callable[[Expr], Expr | None], done: dict[Expr, Expr]) -> Expr:
    new = change(x)
    if new is None:
        args = [done.get(arg) or _replace(arg, change, done) for arg in x.args]
        new = with_args(x, tuple(args)) if args else x
    done[x] = new
    return new


def substitute(root: Expr, values: Mapping[Var, Index]) -> Expr:
    """`root` with indices in place of some of its free variables."""
    return _substitute(root, frozenset((var, values[var]) for var in root.free if var in values))


@lru_cache(maxsize=1 << 14)
def _substitute(root: Expr, pairs: frozenset[tuple[Var, Index]]) -> Expr:
    values = dict(pairs)

    def change(x: Expr) -> Expr | None:
        if x.free.isdisjoint(values):
            return x
        if x.op in REDUCTIONS:
            axes = tuple(Axis(a.name, ix.substitute(a.extent, values)) for a in x.attr)
            inner = {**values, **{old: new.index for old, new in zip(x.attr, axes, strict=True)}}
            return make(x.op, tuple(substitute(arg, inner) for arg in x.args), x.dtype, axes)
        at = tuple(ix.substitute(position, values) for position in x.indices)
        if x.op == "load":
            return load(x.attr._replace(at=at))
        if x.op == "holds":
            return is_nonnegative(at[0])
        return integer(at[0], x.dtype) if x.op == "index" else None

    return replace_outermost(root, change)


def axes_of(*exprs: Expr) -> set[Axis]:
    return {var for x in exprs for var in x.free if isinstance(var, Axis)}


def volume(axes: Iterable[Var]) -> int:
    """The number of points that `axes` span, with dynamic sizes at their largest."""
    return prod(axis.high + 1 for axis in axes)


def show(roots: list[Expr]) -> str:
    """Text in which whatever is used twice gets a name."""
    nodes = walk(roots)
    uses = [part for x in nodes for part in x.args]
    text: dict[Expr, str] = {}
    named: list[str] = []
    for x in nodes:
        axes = f"[{', '.join(map(str, x.attr))}]" if x.op in REDUCTIONS else ""
        name = x.dtype.name if x.op == "cast" else x.op
        call = f"{name}{axes}({', '.join(text[arg] for arg in x.args)})"
        leaves = {"const": x.value, "load": x.attr, "index": x.attr, "holds": f"{x.attr} >= 0"}
        text[x] = str(leaves.get(x.op, call))
        if x.args and uses.count(x) > 1:
            named.append(f"t{len(named)} = {text[x]}")
            text[x] = f"t{len(named) - 1}"
    return "; ".join([*named, *(text[root] for root in roots)])
