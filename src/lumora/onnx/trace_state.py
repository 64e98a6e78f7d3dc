"""What the translators share while one model is traced: its seed, and how sizes are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class TraceState:
    seed: Any = 0  # The call's random seed, as a traced value.
    draws: int = 0  # How many random nodes have been traced so far.
    # Whether to compile a program for each value of a shape input. An exported file cannot.
    may_specialise: bool = True


_current: ContextVar[TraceState] = ContextVar("trace_state")


def current() -> TraceState:
    return _current.get()


@contextmanager
def tracing(state: TraceState) -> Iterator[None]:
    token = _current.set(state)
    try:
        yield
    finally:
        _current.reset(token)
