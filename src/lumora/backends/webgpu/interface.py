"""What the launcher must know of a kernel. It is stored as JSON in the source's first line."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from lumora.graph import index as ix

BAD_INDEX, TRUNCATED_LOOP, NARROW_SUBGROUP = 1, 2, 4  # Bits of the error word.
# A dispatch's parameters are a zero, its number of tiles, its sizes, and its operands' offsets.
ZERO, TILE_COUNT, FIRST_SIZE = range(3)


class BoundOperand(NamedTuple):
    position: int  # Among the run's operands.
    nbytes: int
    bindings: int  # See `BufferVariable`.
    is_weight: bool


class KernelInterface(NamedTuple):
    operands: Sequence[BoundOperand]
    grid: Sequence[Any]  # The number of tiles along each axis, from `index_to_json`.
    parameter_count: int
    uses_scratch: bool
    may_fail: bool

    def as_comment(self) -> str:
        return f"// {json.dumps(self)}"

    @classmethod
    def from_source(cls, source: str) -> "KernelInterface":
        operands, *rest = json.loads(source.partition("\n")[0].removeprefix("// "))
        return cls([BoundOperand(*x) for x in operands], *rest)

    def tile_count(self, sizes: Sequence[int]) -> int:
        return prod(max(_evaluate(count, sizes), 0) for count in self.grid)


def index_to_json(x: ix.Index, sizes: Sequence[ix.Var]) -> list[Any]:
    """`[constant, [factor, atom], ...]`, where an atom is a size's position or `[op, a, b]`."""

    def atom(a: Any) -> Any:
        if isinstance(a, ix.NonlinearAtom):
            return [a.op, index_to_json(a.left, sizes), index_to_json(a.right, sizes)]
        return sizes.index(a)

    terms, constant = ix.parts(x)
    return [constant, *([factor, atom(a)] for a, factor in terms)]


def _evaluate(index: Sequence[Any], sizes: Sequence[int]) -> Any:
    def atom(a: Any) -> Any:
        if isinstance(a, int):
            return sizes[a]
        return ix.NONLINEAR_OPS[a[0]](_evaluate(a[1], sizes), _evaluate(a[2], sizes))

    return index[0] + sum(factor * atom(a) for factor, a in index[1:])
