"""The loop IR: structured loops over registers with lanes. A back end only prints it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lumora.compiler.ir.expr import Buffer
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, Var


class Reg(NamedTuple):
    name: str
    dtype: DType
    lanes: int


class Place(NamedTuple):
    """Neighbouring elements from `offset` on. Lanes where a margin is negative read as zero."""

    buffer: Buffer
    offset: Index
    margins: tuple[Index, ...] = ()
    prefetch: int = 0  # Bytes ahead.


class Compute(NamedTuple):
    """Defines `result`, or with `again` overwrites it. `op` is an elementwise operation, or:

    `const` (attr: the value), `index` (an `Index`), `load` (a `Place`), `shift` (right, by attr),
    `ramp` (attr times the lane), `splat` (a scalar in all lanes), `pack` (a scalar for each lane),
    `lane` (attr: which), `fold` (attr: `add`, `max` or `mul` across the lanes), `max` (NaN wins),
    `fma` (`a + b * c`; attr: whether the sum's next term may share a factor), `dot` (attr: the name
    of a `Dot`, or on a GPU as for `fma`), `shuffle` (the value of the thread whose number differs
    by the bits of attr), `exchange` (attr: a bit of the lane's number, and its value in the lanes
    taken; the result's lanes with that bit come from the second operand).
    """

    result: Reg
    op: str
    args: tuple[Reg, ...] = ()
    attr: Any = None
    again: bool = False


class Write(NamedTuple):
    """Store `value`, unless one of `checked` was a bad index."""

    place: Place
    value: Reg
    checked: tuple[Atom, ...] = ()


class Check(NamedTuple):
    """Defines `var` as `value`, wrapped into `0 .. extent - 1`; if it is bad, as 0 and an error."""

    var: Var
    value: Reg
    extent: Index


class Call(NamedTuple):
    """An instruction with an effect: a barrier, an asynchronous copy, a product of matrices."""

    name: str
    args: tuple[Reg | Place, ...] = ()
    constants: tuple[int | DType, ...] = ()


class For(NamedTuple):
    var: Var
    turns: Index
    body: list[Statement]
    unroll: int = 0  # Turns that the device's compiler is to put side by side.


class If(NamedTuple):
    condition: Reg
    body: list[Statement]


Statement: TypeAlias = Compute | Write | Check | Call | For | If


@dataclass(frozen=True)
class Kernel:
    """One tile's code. `locals` gives each local buffer's offset in the memory of its scope.

    A GPU's worker is a block of threads, of which `resident` may share a multiprocessor.
    """

    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    grid: tuple[tuple[Var, Index], ...]
    locals: dict[Buffer, int]
    scratch_bytes: int
    body: list[Statement]
    shared_bytes: int = 0
    resident: int = 1

    def verify(self) -> None:
        _verify(self.body, set())


def _verify(body: list[Statement], defined: set[Reg]) -> None:
    for statement in body:
        if isinstance(statement, For | If):
            _verify(statement.body, set(defined))
        elif isinstance(statement, Compute):
            assert defined.issuperset(statement.args), f"{statement} reads an undefined register"
            assert (statement.result in defined) == statement.again, f"{statement} redefines"
            defined.add(statement.result)
        elif not isinstance(statement, Call):
            assert statement.value in defined, f"{statement} reads an undefined register"
