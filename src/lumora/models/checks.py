"""Checks of the values that callers pass."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from lumora.errors import LumoraError


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise LumoraError(f"{name} must be a whole number, {minimum} or more, not {value!r}")
    return int(value)


def seeded_generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))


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
