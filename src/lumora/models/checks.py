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


def length_within(name: str, value: Any, minimum: int, limit: int, model: str) -> int:
    """A number of tokens, which may not exceed the `limit` of the model's positions."""
    if whole_number(name, value, minimum) > limit:
        raise LumoraError(
            f"a {name} of {value} is more than the {limit} positions that {model} "
            f"was made for: ask for {limit} or fewer"
        )
    return int(value)


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LumoraError(f"{name} is not valid UTF-8: convert it, as with iconv") from error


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
