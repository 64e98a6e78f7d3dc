"""Which thread of a block holds which point of a stage.

A position along an axis is a number with mixed digits. Each digit is counted either by some bits
of the thread's number, or by the turns of a loop within the thread. Threads that differ only in
bits that no axis uses hold the same values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from lumora.backends.gpu.hardware import THREADS
from lumora.compiler.ir.expr import Axis
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Term, Var

THREAD = Var("thread", 0, THREADS - 1)
MOST_HELD = 128  # Values of one buffer in a thread's registers.


class Digit(NamedTuple):
    size: int
    weight: int = 0  # The thread's number is divided by this. With 0, a loop counts the digit.


Digits = tuple[Digit, ...]  # The least significant first.


@dataclass(frozen=True)
class Layout:
    """`lanes` neighbours along `vector_axis` lie in one thread, and can move as one vector."""

    digits: Mapping[Axis, Digits]
    vector_axis: Axis | None = None
    lanes: int = 1
    unroll: int = 1  # Of the loop over a reduced axis.

    def held(self, axes: Iterable[Axis]) -> int:
        """How many points of these axes one thread has."""
        return prod(d.size for axis in axes for d in self.digits[axis] if not d.weight)

    def span(self, axis: Axis) -> int:
        return prod(digit.size for digit in self.digits[axis])

    def bits(self, axes: Iterable[Axis]) -> int:
        """The bits of a thread's number that tell points of these axes apart."""
        return sum((d.size - 1) * d.weight for axis in axes for d in self.digits[axis])

    def position(self, axis: Axis, turn: Index) -> Index:
        """Where a thread's point number `turn` lies."""
        total: Index = 0
        step = 1
        for digit in self.digits[axis]:
            if digit.weight:
                value = thread_digit(digit)
            else:
                turn, value = ix.divide(turn, digit.size)
            total, step = total + value * step, step * digit.size
        return total

    def vectors_within(self, axis: Axis, extent: Index, lanes: int) -> Index:
        """How many vectors a thread must take, for the block to cover `extent`."""
        *lower, top = self.digits[axis] or (Digit(1),)
        if top.weight:
            return self.held([axis]) // lanes
        step, held = prod(d.size for d in lower), prod(d.size for d in lower if not d.weight)
        if held % lanes:
            return ix.ceil_div(extent, step * lanes)
        return ix.ceil_div(extent, step) * (held // lanes)

    def __str__(self) -> str:
        def show(digits: Digits) -> str:
            return " x ".join(f"{d.size}{' threads' * bool(d.weight)}" for d in digits[::-1]) or "1"

        return ", ".join(f"{axis}: {show(digits)}" for axis, digits in self.digits.items())


def thread_digit(digit: Digit) -> Index:
    return ix.divide(ix.divide(THREAD.index, digit.weight)[0], digit.size)[1]


def thread_bits(mask: int) -> Index:
    """The bits of the thread's number that `mask` selects, pushed together."""
    weights = [1 << bit for bit in range(mask.bit_length()) if mask >> bit & 1]
    runs = covering([Digit(2, weight) for weight in weights], 1)
    return Layout({_ANY: runs}).position(_ANY, 0)


_ANY = Axis("any", 1)


def covering(digits: Sequence[Digit], size: int) -> Digits:
    """These digits, and a loop for the rest of `size`, in the one form that equal ones share."""
    merged: list[Digit] = []
    for digit in (*digits, Digit(-(-size // prod(d.size for d in digits)))):
        if merged and digit.weight == merged[-1].weight * merged[-1].size:
            merged[-1] = Digit(merged[-1].size * digit.size, merged[-1].weight)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


def arrange(
    threads: Mapping[Axis, int], vector_axis: Axis | None = None, lanes: int = 1, unroll: int = 1
) -> Layout:
    """Neighbouring threads go along the first of the axes."""
    digits, weight = {}, 1
    for axis, count in threads.items():
        vector = Digit(lanes if axis == vector_axis else 1)
        digits[axis] = covering([vector, Digit(count, weight)], axis.high + 1)
        weight *= count
    return Layout(digits, vector_axis, lanes, unroll)


def power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def alignment(x: Index) -> int:
    """A number that divides every value of `x`; 0 if that is always 0."""
    terms, constant = ix.parts(x)
    return gcd(constant, *(c * _atom_alignment(atom) for atom, c in terms))


def _atom_alignment(atom: Atom) -> int:
    if not isinstance(atom, Term) or atom.op == "//":
        return 1
    left, right = alignment(atom.left), alignment(atom.right)
    return left * right if atom.op == "*" else gcd(left, right)


def index_type(x: Index) -> str:
    """The narrower type if no partial sum can overflow it: 64-bit arithmetic is slow."""
    terms, constant = ix.parts(x)
    most = abs(constant) + sum(abs(c) * max(-atom.low, atom.high) for atom, c in terms)
    return "i32" if most < 2**31 else "i64"
