"""Timing a prompt and a run of decoding, the same way for every engine."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from itertools import islice
from typing import NamedTuple

from lumora import models

SHORT_PROMPT = 8


class Side(NamedTuple):
    reset: Callable[[], None]
    generate: Callable[..., Iterator[int]]


def lumora_side(model: models.Model) -> Side:
    """It does not speculate: the answer to random tokens repeats, which would flatter it."""
    settings = {"temperature": 0, "ignore_eos": True}
    if "speculate" in signature(model.generate).parameters:  # `regression.py` runs old commits too.
        settings["speculate"] = False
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


class Continuation:
    """Times further decoding of one text at each call, so that a long prompt is paid for once."""

    def __init__(self, side: Side, ids: list[int], count: int, turns: int) -> None:
        self._start = partial(side.generate, ids, max_tokens=1 + turns * (1 + count))
        self._count, self._turns, self._left = count, turns, 0
        self._tokens: Iterator[int] = iter(())

    def __call__(self) -> float:
        if not self._left:
            self.close()
            self._tokens, self._left = self._start(), self._turns
            next(self._tokens)
        self._left -= 1
        next(self._tokens)  # An engine may have worked on this one while it waited.
        start = time.perf_counter()
        made = len(list(islice(self._tokens, self._count)))
        seconds = time.perf_counter() - start
        if made != self._count:
            sys.exit(f"a side stopped after {made} of {self._count} tokens")
        return seconds

    def close(self) -> None:
        getattr(self._tokens, "close", lambda: None)()
