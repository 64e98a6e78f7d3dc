"""What the launcher must know of a kernel. It travels as JSON, in the first line of the source."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from lumora.graph import index as ix
from lumora.graph.index import Index, Term, Var

BAD_INDEX, CUT_LOOP, NARROW_SUBGROUP = 1, 2, 4  # Bits of the error word.


class Operand(NamedTuple):
    number: int
    nbytes: int
    pieces: int
    is_weight: bool


class Interface(NamedTuple):
    """Its parameters are a zero, the number of tiles, its sizes, and where each operand starts."""

    operands: Sequence[Operand]
    grid: Sequence[Any]
    parameters: int
    uses_scratch: bool
    may_fail: bool

    def line(self) -> str:
        return f"// {json.dumps(self)}"

    @classmethod
    def of(cls, source: str) -> "Interface":
        operands, *rest = json.loads(source[3 : source.index("\n")])
        return cls([Operand(*x) for x in operands], *rest)

    def tiles(self, sizes: Sequence[int]) -> int:
        return prod(max(_value(count, sizes), 0) for count in self.grid)


def formula(x: Index, sizes: Sequence[Var]) -> list[Any]:
    """A constant, and then terms: a factor, with the number of a size or with an operation."""

    def atom(a: Any) -> Any:
        if isinstance(a, Term):
            return [a.op, formula(a.left, sizes), formula(a.right, sizes)]
        return sizes.index(a)

    terms, constant = ix.parts(x)
    return [constant, *([factor, atom(a)] for a, factor in terms)]


def _value(formula: Sequence[Any], sizes: Sequence[int]) -> Any:
    def atom(a: Any) -> Any:
        return (
            sizes[a] if isinstance(a, int) else ix.TERMS[a[0]](*(_value(x, sizes) for x in a[1:]))
        )

    return formula[0] + sum(factor * atom(a) for factor, a in formula[1:])
