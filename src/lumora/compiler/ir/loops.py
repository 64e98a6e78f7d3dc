"""The loop IR: structured loops and conditionals over scalar and vector registers.

It is the last form of a kernel. A back end prints it as C, CUDA or WGSL, and decides nothing more.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lumora.compiler.ir.buffers import Buffer
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, Var


class Reg(NamedTuple):
    """A virtual register: a scalar if it has one lane, and else a vector."""

    name: str
    dtype: DType
    lanes: int


class Place(NamedTuple):
    """An address: the adjacent elements of `buffer` from `offset` on.

    Each of `margins` is a distance to the buffer's edge. Lanes where one is negative read as zero.
    """

    buffer: Buffer
    offset: Index
    margins: tuple[Index, ...] = ()
    prefetch: int = 0  # If set, a load also prefetches this many bytes ahead.
    lanes: int = 0  # If set, only this many of the first lanes are loaded or stored.
    non_temporal: bool = False  # Whether what is prefetched stays out of the outer caches.


class Compute(NamedTuple):
    """Defines `result`, unless it `overwrites` it. `op` is an elementwise operation, or:

    - `const`, `index`, `load`: the value, `Index` or `Place` in `attr`.
    - `splat`: a scalar in every lane. `pack`: one scalar for each lane. `lane`: lane number `attr`.
    - `set_lane`: the first operand, with the second as the lane whose `Index` is `attr`.
    - `ramp`: `attr` times the lane's number. `shift`: to the right, by `attr` bits.
    - `fold`: a horizontal reduction of the lanes by `attr`, which is `add`, `max` or `mul`.
    - `max`: the greater operand, or NaN if either is.
    - `fma`: `a + b * c`. `attr` says whether the sum's next term may share a factor with this one.
    - `horner`: `a * b + c`, rounded once if the processor can.
    - `div_shared`: a quotient by any divisor, which all lanes share.
    - `exp2_flushed`: as `exp2`, but a subnormal result may be zero.
    - `div_moderate`: a quotient by a positive divisor far from 0 and from overflow. `attr` says
      whether the dividend is far from overflow too.
    - `dot`: a dot instruction. `attr` is the name of a `Dot`, or on a GPU as for `fma`.
    - `shuffle`: the operand as it is in the GPU thread whose number is this one's XOR `attr`.
    - `shuffle_two`: lane `i` is lane `attr[i]` of the two operands, laid end to end.
    - `exchange`: a two-vector shuffle. With `attr = (bit, taken)`, lane `i` of the result is lane
      `i & ~bit | taken` of the second operand if `i & bit`, and else of the first.
    """

    result: Reg
    op: str
    args: tuple[Reg, ...] = ()
    attr: Any = None
    overwrites: bool = False


class Write(NamedTuple):
    """Stores `value`, unless one of the indices in `checked` was out of range."""

    place: Place
    value: Reg
    checked: tuple[Atom, ...] = ()


class Check(NamedTuple):
    """A bounds check. Defines `var` as the index `value`, counted from the end if it is negative.

    If it is out of range, `var` is 0 and the call ends with an error.
    """

    var: Var
    value: Reg
    extent: Index


class Intrinsic(NamedTuple):
    """An intrinsic with a side effect: a barrier, a prefetch, an asynchronous copy, a product."""

    name: str
    args: tuple[Reg | Place | Buffer, ...] = ()
    constants: tuple[int | DType, ...] = ()


class For(NamedTuple):
    """A loop of `var`. `turns` is the trip count: device plug-ins know it by that name."""

    var: Var
    turns: Index
    body: list[Statement]
    unroll: int = 0  # If set, the unroll factor that the device's compiler is asked for.
    first: Index = 0  # Only a GPU's loop over tiles starts elsewhere.


class If(NamedTuple):
    condition: Reg
    body: list[Statement]


Statement: TypeAlias = Compute | Write | Check | Intrinsic | For | If


class Producer(NamedTuple):
    """The code of a warp that copies a tile's operands into shared memory, ahead of the others."""

    tensor_maps: list[Statement]  # They are written once, before a run's first tile.
    body: list[Statement]
    buffers: tuple[Buffer, ...]  # What it fills.
    ring_bytes: int  # The least room in which the tile's copies cannot deadlock.
    copies_results: bool  # Whether it reads more than weights, and so must wait for other kernels.


@dataclass(frozen=True)
class Kernel:
    """The code of one tile. `locals` has each local buffer's offset in the memory of its scope.

    On a GPU a thread block runs the tile, and `resident` blocks may share a multiprocessor.
    """

    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    grid: tuple[tuple[Var, Index], ...]
    locals: dict[Buffer, int]
    scratch_bytes: int
    body: list[Statement]
    shared_bytes: int = 0
    resident: int = 1
    producer: Producer | None = None

    def __post_init__(self) -> None:
        _verify(self.body, set())


def _verify(body: list[Statement], defined: set[Reg]) -> None:
    """Checks that each register is defined once, and before it is read."""
    for s in body:
        if isinstance(s, For | If):
            _verify(s.body, set(defined))
        elif isinstance(s, Compute):
            assert defined.issuperset(s.args), f"{s} reads an undefined register"
            assert (s.result in defined) == s.overwrites, f"{s} redefines"
            defined.add(s.result)
        elif not isinstance(s, Intrinsic):
            assert s.value in defined, f"{s} reads an undefined register"
