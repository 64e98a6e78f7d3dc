"""The array API's functions whose result has a shape that depends on the values.

A compiled program has its shapes before it runs, so each of these names what to use instead.
"""

from typing import NoReturn

from lumora.errors import ShapeError
from lumora.graph.node import user_line
from lumora.ops.promotion import Operand

_BY_SORTING = "use lm.sort and mark where neighbours differ, or NumPy outside the function"


def refuse(name: str, advice: str) -> NoReturn:
    raise ShapeError(f"{name}: the result's shape depends on the values: {advice} ({user_line()})")


def nonzero(x: Operand, /) -> NoReturn:
    refuse("nonzero", "use lm.where, or lm.top_k(x != 0, k) for the first k indices")


def unique_all(x: Operand, /) -> NoReturn:
    refuse("unique_all", _BY_SORTING)


def unique_counts(x: Operand, /) -> NoReturn:
    refuse("unique_counts", _BY_SORTING)


def unique_inverse(x: Operand, /) -> NoReturn:
    refuse("unique_inverse", _BY_SORTING)


def unique_values(x: Operand, /) -> NoReturn:
    refuse("unique_values", _BY_SORTING)
