"""Thread layouts: which thread of a block computes which point of a stage.

As in CuTe or Triton, a position along an axis is a mixed-radix number. Each digit comes either
from some bits of the thread's number, or from a loop within the thread. Threads that differ only
in bits that no axis uses compute the same values.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd, inf, prod
from typing import NamedTuple

from lumora.backends.gpu.hardware import MAX_VALUES_PER_THREAD, THREADS, VECTOR_BYTES
from lumora.compiler.ir import loops, tiles
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Axes, Axis
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, NonlinearAtom, Var

THREAD = Var("thread", 0, THREADS - 1)


class Digit(NamedTuple):
    """Its value is `thread // thread_stride % size`. With no stride, a loop counts it instead."""

    size: int
    thread_stride: int = 0


class ThreadLayout(NamedTuple):
    """Each axis's digits, least significant first. `lanes` along `vector_axis` move as a vector."""

    digits: Mapping[Axis, tuple[Digit, ...]]
    vector_axis: Axis | None = None
    lanes: int = 1
    unroll: int = 1  # The unroll factor of the loop over a reduced axis.

    def per_thread(self, axes: Iterable[Axis]) -> int:
        """How many points of these axes one thread has."""
        return prod(d.size for axis in axes for d in self.digits[axis] if not d.thread_stride)

    def span(self, axis: Axis) -> int:
        """How many positions of `axis` the whole block covers, with any padding."""
        return prod(digit.size for digit in self.digits[axis])

    def lanes_along(self, axis: Axis) -> int:
        return self.lanes if axis == self.vector_axis else 1

    def thread_mask(self, axes: Iterable[Axis]) -> int:
        """The bits of a thread's number that tell points of these axes apart."""
        return sum((d.size - 1) * d.thread_stride for axis in axes for d in self.digits[axis])

    def position(self, axis: Axis, number: Index) -> Index:
        """The position along `axis` of a thread's point with that `number`."""
        total: Index = 0
        step = 1
        for digit in self.digits[axis]:
            if digit.thread_stride:
                value = thread_digit(*digit)
            else:
                number, value = ix.divide(number, digit.size)
            total, step = total + value * step, step * digit.size
        return total

    def vectors_within(self, axis: Axis, extent: Index, lanes: int) -> Index:
        """How many vectors a thread must take, for the block to cover `extent`."""
        top = self.digits[axis][-1] if self.digits[axis] else Digit(1)
        if top.thread_stride:
            return self.per_thread([axis]) // lanes
        # Each step of the top digit covers `step` positions, of which a thread has `own`.
        step, own = self.span(axis) // top.size, self.per_thread([axis]) // top.size
        if own % lanes:
            return ix.ceil_div(extent, step * lanes)
        return ix.ceil_div(extent, step) * (own // lanes)

    def __str__(self) -> str:
        def show(digits: tuple[Digit, ...]) -> str:
            parts = (f"{size} threads" if stride else str(size) for size, stride in digits[::-1])
            return " x ".join(parts) or "1"

        return ", ".join(f"{axis}: {show(digits)}" for axis, digits in self.digits.items())


Layouts = Mapping[tiles.Stage, ThreadLayout]


def is_rolled(stage: tiles.Stage, layout: ThreadLayout) -> bool:
    """Whether a thread loops over its results a vector at a time, instead of holding them all."""
    return bool(stage.serial) or layout.per_thread(stage.axes) > MAX_VALUES_PER_THREAD


def results_at_once(stage: tiles.Stage, layout: ThreadLayout) -> int:
    if is_rolled(stage, layout):
        return layout.lanes if layout.vector_axis in stage.axes else 1
    return layout.per_thread(stage.axes)


def by_stride(access: Access, axes: Axes) -> tuple[Axis, ...]:
    """`axes` by their strides in `access`, the smallest first. Unused axes come last."""
    own = tiles.accessed_axes(access)
    return tuple(
        sorted(axes[::-1], key=lambda a: (a not in own, abs(tiles.stride(access, a) or inf)))
    )


def thread_digit(size: int, stride: int) -> Index:
    return ix.divide(ix.divide(THREAD.index, stride)[0], size)[1]


def thread_bits(mask: int) -> Index:
    """The bits of the thread's number that `mask` selects, packed together."""
    bits = [Digit(2, 1 << bit) for bit in range(mask.bit_length()) if mask >> bit & 1]
    axis = Axis("any", 1)
    return ThreadLayout({axis: covering(bits)}).position(axis, 0)


def covering(digits: Sequence[Digit], length: int = 1) -> tuple[Digit, ...]:
    """These digits, then a loop for the rest of `length`, merged into a canonical form."""
    merged: list[Digit] = []
    for digit in (*digits, Digit(-(-length // prod(d.size for d in digits)))):
        if merged and digit.thread_stride == merged[-1].thread_stride * merged[-1].size:
            merged[-1] = Digit(merged[-1].size * digit.size, merged[-1].thread_stride)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << max(n, 1).bit_length() - 1


def alignment(x: Index) -> int:
    """A number that divides every value of `x`; 0 if that is always 0."""
    terms, constant = ix.parts(x)
    return gcd(constant, *(c * _atom_alignment(atom) for atom, c in terms))


def access_alignment(place: loops.Place, lanes: int) -> int:
    """The widest unit, in bytes, in which these lanes can be accessed."""
    size = place.buffer.dtype.itemsize
    return gcd(alignment(place.offset) * size, lanes * size, VECTOR_BYTES)


def _atom_alignment(atom: Atom) -> int:
    if not isinstance(atom, NonlinearAtom) or atom.op == "//":
        return 1
    left, right = alignment(atom.left), alignment(atom.right)
    return left * right if atom.op == "*" else gcd(left, right)


def index_type(x: Index) -> str:
    """`i32` if no partial sum of `x` can overflow it, since 64-bit arithmetic is slow."""
    terms, constant = ix.parts(x)
    largest = abs(constant) + sum(abs(c) * max(-atom.low, atom.high) for atom, c in terms)
    return "i32" if largest < 2**31 else "i64"
