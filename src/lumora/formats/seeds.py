"""The seed of an imported model that draws random numbers: an input that a call may leave out."""

import operator
import secrets
from collections.abc import Container
from typing import Any

import numpy as np

from lumora.errors import DTypeError


def seed_name(inputs: Container[str]) -> str:
    """`seed`, unless the model has an input of that name."""
    name = "seed"
    while name in inputs:
        name = f"random_{name}"
    return name


def call_seed(given: Any = None) -> np.int64:
    """The caller's seed, or a new one for this call."""
    try:
        return np.int64(secrets.randbits(63) if given is None else operator.index(given))
    except (OverflowError, TypeError):
        raise DTypeError(f"a seed must be one integer of 64 bits, not {given!r:.40}") from None
