"""Checks of the values that callers pass."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from lumora.errors import LumoraError


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise LumoraError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str | None]) -> None:
    if value not in list(choices):
        raise LumoraError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise LumoraError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise LumoraError(f"{name} must be a finite number, 0 or more, not {value!r}")
    return float(value)
