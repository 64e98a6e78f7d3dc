"""Limits the work of tracing one model.

Loops and functions multiply, so a tiny file could otherwise take hours or all of the memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lumora.graph import Node
from lumora.onnx.dtypes import UnsupportedError

MAX_NODES = 1_000_000  # With functions expanded and loops unrolled.
MAX_ITERATIONS = 10_000  # In total, over the loops that are unrolled or constant-folded.


class TooLargeError(UnsupportedError):
    """The model exceeds a limit. Unlike other errors, this stops any retry of the trace."""


@dataclass
class TraceBudget:
    """What one trace has used so far."""

    nodes: int = 0
    iterations: int = 0
    repeats: int = 1  # How many more times the enclosing unrolled loops will reach this point.
    folded_scans: dict[Node, Any] = field(default_factory=dict)  # Each is evaluated only once.

    def check_room(self, iterations: int = 0, nodes: int = 0) -> None:
        """Raises `TooLargeError` if this much more work would exceed a limit."""
        if self.iterations + iterations > MAX_ITERATIONS:
            raise TooLargeError(
                f"the model's loops must be unrolled or evaluated while it is traced, which takes "
                f"more than the limit of {MAX_ITERATIONS:,} iterations in all (nested loops "
                f"multiply): keep shapes the same from one iteration to the next"
            )
        if self.nodes + nodes > MAX_NODES:
            raise TooLargeError(
                f"with its functions expanded and its loops unrolled, the model has more than "
                f"the limit of {MAX_NODES:,} nodes: split it into smaller models"
            )

    def spend(self, iterations: int = 0, nodes: int = 0) -> None:
        self.check_room(iterations, nodes)
        self.iterations += iterations
        self.nodes += nodes

    @contextmanager
    def iteration(self, nodes: int, remaining: int = 1) -> Iterator[None]:
        """Accounts for tracing a loop body of `nodes` nodes once, out of `remaining` certain times.

        Enclosing loops are assumed to repeat this work, so that a nest of loops that is too large
        is refused on entry.
        """
        outer = self.repeats
        self.check_room(outer * remaining, outer * remaining * nodes)
        self.spend(iterations=1)
        self.repeats = outer * remaining
        try:
            yield
        finally:
            self.repeats = outer


_current: ContextVar[TraceBudget] = ContextVar("budget")


def current() -> TraceBudget:
    return _current.get()


@contextmanager
def new_budget() -> Iterator[None]:
    """Makes an unused budget current for the length of one trace."""
    token = _current.set(TraceBudget())
    try:
        yield
    finally:
        _current.reset(token)
