"""Symbolic integers, for dynamic sizes and for the indices of loads and stores.

An `Index` is a Python `int` or an `Affine`: a constant plus a weighted sum of atoms. An atom is a
variable (`Var`) or an operation on two indices (`NonlinearAtom`). Every atom has bounds, by which
divisions and minimums are simplified. Indices are kept in a normal form, so `==` compares them.
In a user's traced code `==` compares values instead: see `size_comparisons.py`.

Tiling does little besides this arithmetic, and repeats it for every candidate. So indices are
interned, and the results of their operations are cached.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import gcd, prod
from typing import Any, TypeAlias

from lumora.errors import ShapeError
from lumora.graph.interning import Interned, intern

# An index repeats its operand in a quotient and a remainder, so a chain of reshapes or gathers
# doubles its length at each step. Past this many atoms, the value is materialised instead.
MAX_INDEX_ATOMS = 48
_CACHE_SIZE = 1 << 15  # Results of each operation: enough for a language model's regions.


class Atom:
    """An integer from `low` to `high` that is not a sum. Its `key` identifies it.

    `free` holds the variables that it depends on.
    """

    __slots__ = ("__weakref__", "free", "high", "key", "length", "low")

    def __init__(self, key: str, low: int, high: int, free: frozenset[Var] | None = None) -> None:
        self.key, self.low, self.high = key, low, high
        self.free: frozenset[Var] = free or frozenset()
        self.length = 1  # How many atoms it is written with, itself included.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.key, self.low, self.high

    @property
    def index(self) -> Index:
        """This atom as an `Index`."""
        return self.low if self.low == self.high else _affine(((self, 1),), 0)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        raise NotImplementedError


class _InternedAtom(Atom, metaclass=Interned):
    """A subclass must define `__reduce__`, so that a copy is interned too."""

    __slots__ = ()
    __eq__, __hash__ = object.__eq__, object.__hash__


class Var(_InternedAtom):
    """A named integer: a dynamic size, a loop's counter, or an axis."""

    __slots__ = ("name",)
    depends_on_data = False  # See `data_sizes.py`.

    def __init__(self, name: str, low: int, high: int, key: str = "") -> None:
        super().__init__(key or f"{name}[{low}:{high}]", low, high)
        self.name, self.free = name, frozenset((self,))

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.low, self.high, self.key)

    def __repr__(self) -> str:
        return self.name

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return values.get(self, self.index)


class NonlinearAtom(_InternedAtom):
    """A nonlinear operation: `//`, `%`, `min`, or `*` of two atoms."""

    __slots__ = ("left", "op", "right")

    def __init__(self, op: str, left: Index, right: Index, low: int, high: int) -> None:
        super().__init__(f"({key(left)} {op} {key(right)})", low, high, free(left) | free(right))
        self.op, self.left, self.right = op, left, right
        self.length += length([left, right])

    def __reduce__(self) -> tuple[Any, ...]:
        return NonlinearAtom, (self.op, self.left, self.right, self.low, self.high)

    def __repr__(self) -> str:
        if self.op == "min":
            return f"min({self.left}, {self.right})"
        return f"(({self.left}) {self.op} {self.right})"

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return NONLINEAR_OPS[self.op](substitute(self.left, values), substitute(self.right, values))


class Affine:
    """`constant + sum(coefficient * atom)`. Arithmetic gives a plain `int` where it can.

    Only `linear` makes one, so that equal ones are the same object.
    """

    __slots__ = ("__weakref__", "constant", "free", "high", "key", "low", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.key = "+".join([f"{c}*{atom.key}" for atom, c in terms]) + f"+{constant}"
        self.low = self.high = constant
        self.free: frozenset[Var] = frozenset()
        for atom, c in terms:
            self.low += c * (atom.low if c > 0 else atom.high)
            self.high += c * (atom.high if c > 0 else atom.low)
            self.free |= atom.free

    def __reduce__(self) -> tuple[Any, ...]:
        return linear, (self.terms, self.constant)

    def __repr__(self) -> str:
        shown = [repr(atom) if c == 1 else f"{c}*{atom}" for atom, c in self.terms]
        shown += [str(self.constant)] if self.constant else []
        return " + ".join(shown).replace("+ -1*", "- ").replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        return _add(self, other) if isinstance(other, _INDEX_TYPES) else NotImplemented

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other) if isinstance(other, _INDEX_TYPES) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __sub__(self, other: Index) -> Index:
        return self + -other if isinstance(other, _INDEX_TYPES) else NotImplemented

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return divide(self, other)[0] if isinstance(other, _INDEX_TYPES) else NotImplemented

    def __mod__(self, other: Index) -> Index:
        return divide(self, other)[1] if isinstance(other, _INDEX_TYPES) else NotImplemented

    def __bool__(self) -> bool:
        raise ShapeError(f"the size {self} is known only at run time, so Python cannot test it")


class DataAffine(Affine):
    """An `Affine` in which some variable is a size that depends on data."""

    __slots__ = ()


Index: TypeAlias = int | Affine
Shape: TypeAlias = tuple[Index, ...]
Sizes: TypeAlias = Mapping[Var, int]
_INDEX_TYPES = (int, Affine)  # `int | Affine` would build a union for each test.


@lru_cache(maxsize=_CACHE_SIZE)
def _affine(terms: tuple[tuple[Atom, int], ...], constant: int) -> Affine:
    has_data = any(var.depends_on_data for atom, _ in terms for var in atom.free)
    return intern((terms, constant), (DataAffine if has_data else Affine)(terms, constant))


@lru_cache(maxsize=_CACHE_SIZE)
def _add(a: Affine, b: Index) -> Index:
    if isinstance(b, int):
        return _affine(a.terms, a.constant + b)
    return linear(a.terms + b.terms, a.constant + b.constant)


@lru_cache(maxsize=_CACHE_SIZE)
def _multiply(a: Affine, b: Index) -> Index:
    if isinstance(b, int):
        return _affine(tuple((atom, c * b) for atom, c in a.terms), a.constant * b) if b else 0
    # (A + c)(B + d) = AB + (A + c)d + Bc, where c and d are the constants.
    mixed = linear(((_product(x, y), c * d) for x, c in a.terms for y, d in b.terms), 0)
    return mixed + a * b.constant + (b - b.constant) * a.constant


def linear(terms: Iterable[tuple[Atom, int]], constant: int) -> Index:
    """`constant + sum(coefficient * atom)` in normal form: like terms merged, and sorted."""
    merged: dict[Atom, int] = {}
    for atom, coefficient in terms:
        merged[atom] = merged.get(atom, 0) + coefficient
    kept = sorted((term for term in merged.items() if term[1]), key=lambda term: term[0].key)
    return _affine(tuple(kept), constant) if kept else constant


def parts(x: Index) -> tuple[tuple[tuple[Atom, int], ...], int]:
    """The (atom, coefficient) pairs of `x`, and its constant."""
    return ((), x) if isinstance(x, int) else (x.terms, x.constant)


def low(x: Index) -> int:
    """A lower bound on `x`."""
    return x if isinstance(x, int) else x.low


def high(x: Index) -> int:
    """An upper bound on `x`."""
    return x if isinstance(x, int) else x.high


def key(x: Index) -> str:
    """Text that identifies `x`, with the bounds of its variables."""
    return str(x) if isinstance(x, int) else x.key


def free(x: Index) -> frozenset[Var]:
    """The variables that `x` depends on."""
    return frozenset() if isinstance(x, int) else x.free


def length(indices: Iterable[Index]) -> int:
    """How many atoms `indices` are written with."""
    return sum(atom.length for x in indices for atom, _ in parts(x)[0])


def atoms(x: Index) -> list[Atom]:
    """Every atom of `x`, inner ones first."""
    found: list[Atom] = []
    for atom, _ in parts(x)[0]:
        if isinstance(atom, NonlinearAtom):
            found += atoms(atom.left) + atoms(atom.right)
        found.append(atom)
    return found


def replace_atoms(x: Index, change: Callable[[Atom], Index]) -> Index:
    """`x` with `change` applied to each of its outermost atoms."""
    old_terms, constant = parts(x)
    terms: list[tuple[Atom, int]] = []
    for atom, c in old_terms:
        new_terms, offset = parts(change(atom))
        terms += [(new, c * d) for new, d in new_terms]
        constant += c * offset
    return linear(terms, constant)


def substitute(x: Index, values: Mapping[Var, Index]) -> Index:
    """`x` with indices in place of some variables, simplified again."""
    if isinstance(x, int) or x.free.isdisjoint(values):
        return x
    return _substitute(x, tuple([(var, values[var]) for var in x.free if var in values]))


@lru_cache(maxsize=_CACHE_SIZE)
def _substitute(x: Affine, pairs: tuple[tuple[Var, Index], ...]) -> Index:
    values = dict(pairs)
    return replace_atoms(x, lambda atom: atom.substitute(values))


def evaluate(x: Index, value_of: Callable[[Any], Any], least: Callable[..., Any] = min) -> Any:
    """The value of `x`, as an integer or an array. `value_of` gives each variable's value.

    For arrays, pass an elementwise minimum as `least`.
    """
    terms, total = parts(x)
    for atom, c in terms:
        if isinstance(atom, NonlinearAtom):
            op = least if atom.op == "min" else _VALUE_OPS[atom.op]
            value = op(evaluate(atom.left, value_of, least), evaluate(atom.right, value_of, least))
        else:
            value = value_of(atom)
        total = total + c * value
    return total


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    """`shape` as plain integers, given the value of each dynamic size."""
    return tuple(n if isinstance(n, int) else evaluate(n, sizes.__getitem__) for n in shape)


def count(shape: Iterable[Index]) -> Index:
    """The number of elements in `shape`."""
    return prod(shape)


@lru_cache(maxsize=_CACHE_SIZE, typed=True)
def least(a: Index, b: Index) -> Index:
    """The smaller of two sizes, which may be dynamic."""
    if high(a - b) <= 0:
        return a
    if high(b - a) <= 0:
        return b
    return NonlinearAtom("min", a, b, min(low(a), low(b)), min(high(a), high(b))).index


def ceil_div(a: Index, b: int) -> Index:
    return divide(a + (b - 1), b)[0]


def _product(a: Atom, b: Atom) -> Atom:
    """`a * b`, with the factors sorted so that equal products are equal atoms."""
    factors = sorted([*_factors(a), *_factors(b)], key=lambda atom: atom.key)
    result = factors[0]
    for factor in factors[1:]:
        corners = [x * y for x in (result.low, result.high) for y in (factor.low, factor.high)]
        result = NonlinearAtom("*", result.index, factor.index, min(corners), max(corners))
    return result


def _factors(atom: Atom) -> list[Atom]:
    if isinstance(atom, NonlinearAtom) and atom.op == "*":
        sides = parts(atom.left)[0] + parts(atom.right)[0]  # Each side is a single atom.
        return [factor for side, _ in sides for factor in _factors(side)]
    return [atom]


@lru_cache(maxsize=_CACHE_SIZE)
def divide(x: Index, by: Index) -> tuple[Index, Index]:
    """The floored quotient and the remainder, for a positive divisor."""
    if isinstance(by, Affine):
        return _divide_by_size(x, by)
    if isinstance(x, int):
        return divmod(x, by)
    # Terms that are multiples of the divisor go straight to the quotient.
    whole = linear(((atom, c // by) for atom, c in x.terms if c % by == 0), x.constant // by)
    rest = x - whole * by
    if low(rest) // by == high(rest) // by:  # The bounds fix the quotient of the rest.
        return whole + low(rest) // by, rest - low(rest) // by * by
    # A part smaller than a common factor of the others cannot carry: (8a + b) // 16 = a // 2.
    terms, constant = parts(rest)
    for factor in sorted({gcd(c, by) for _, c in terms} - {1}, reverse=True):
        small = linear(((atom, c) for atom, c in terms if c % factor), constant % factor)
        if low(small) >= 0 and high(small) < factor:
            quotient, remainder = divide(divide(rest - small, factor)[0], by // factor)
            return whole + quotient, remainder * factor + small
    quotient = NonlinearAtom("//", rest, by, low(rest) // by, high(rest) // by).index
    return whole + quotient, NonlinearAtom("%", rest, by, 0, by - 1).index


def _divide_by_size(x: Index, by: Affine) -> tuple[Index, Index]:
    """Division by a dynamic size. A divisor of one term cancels if it can, as in a reshape."""
    if len(by.terms) == 1 and not by.constant and not parts(x)[1]:
        ((divisor, scale),) = by.terms
        quotient: Index = 0
        for atom, c in parts(x)[0]:
            kept = Counter(_factors(atom)) - Counter(_factors(divisor))
            quotient = quotient + count(f.index for f in kept.elements()) * (c // scale)
        if quotient * by == x:
            return quotient, 0
    floored = NonlinearAtom("//", x, by, min(low(x), 0), max(high(x), 0))
    return floored.index, NonlinearAtom("%", x, by, 0, by.high - 1).index


# What each `NonlinearAtom` does to numbers, and to indices.
_VALUE_OPS = {"//": operator.floordiv, "%": operator.mod, "*": operator.mul}
NONLINEAR_OPS: dict[str, Callable[[Index, Index], Index]] = {
    "//": lambda a, b: divide(a, b)[0],
    "%": lambda a, b: divide(a, b)[1],
    "*": operator.mul,
    "min": least,
}
