"""Timing a prompt and a run of decoding, the same way for every engine."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from lumora import models

SHORT_PROMPT = 8


class Side(NamedTuple):
    reset: Callable[[], None]
    generate: Callable[..., Iterator[int]]


def lumora_side(model: models.Model) -> Side:
    """It does not speculate: the answer to random tokens repeats, which would flatter it."""
    settings = {"temperature": 0, "ignore_eos": True, "speculate": False}
    return Side(model.reset, partial(model.generate, **settings))


def time_prompt(side: Side, ids: list[int]) -> float:
    """From an empty context to the first token."""
    side.reset()
    start = time.perf_counter()
    list(side.generate(ids, max_tokens=1))
    return time.perf_counter() - start


def time_decode(side: Side, ids: list[int], count: int) -> float:
    """From the first token, which the prompt pays for, until `count` more are made."""
    tokens = side.generate(ids, max_tokens=1 + count)
    next(tokens)
    start = time.perf_counter()
    made = len(list(tokens))
    seconds = time.perf_counter() - start
    if made != count:
        sys.exit(f"a side stopped after {made} of {count} tokens")
    return seconds
