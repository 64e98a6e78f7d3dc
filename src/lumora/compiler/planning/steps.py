"""A program as kernel calls and loops, over storage that has no address yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lumora.compiler.ir.region import Region
from lumora.graph import index as ix
from lumora.graph.index import Index, Var
from lumora.graph.node import Node

# The length of a loop that ends early is only a bound, often 2**63 - 1. Costs are estimated for at
# most this many iterations, so that the bound does not decide how long the search takes.
ASSUMED_ITERATIONS = 64


@dataclass(eq=False)
class Storage:
    """Memory for one value at a time: the launch's argument `slot`, or a part of the arena."""

    nbytes: int
    slot: int | None = None
    is_writable: bool = True
    alias_of: Storage | None = None

    @property
    def actual(self) -> Storage:
        return self.alias_of.actual if self.alias_of else self


class KernelCall(NamedTuple):
    region: Region
    storage: Sequence[Storage]  # One for each of the region's buffers.
    nodes: Sequence[Node] = ()  # Likewise.
    lines: Sequence[str] = ()  # The user's source lines.
    kernel: int = 0  # Its number among the program's kernels, once those exist.

    @property
    def written(self) -> list[int]:
        """The positions of its results among its buffers."""
        return [self.region.buffers.index(target.buffer) for target in self.region.targets]


class LoopCall(NamedTuple):
    counter: Var
    length: Index
    body: list[Step]
    carried: list[Storage]
    condition: Storage | None  # The carry that ends the loop early, if there is one.


Step: TypeAlias = KernelCall | LoopCall


def kernel_calls(
    steps: Sequence[Step], times: int = 1, assumed: int = ASSUMED_ITERATIONS
) -> Iterator[tuple[KernelCall, int]]:
    """Each call, inside loops too, with an estimate of how often it runs."""
    for step in steps:
        if isinstance(step, KernelCall):
            yield step, times
        elif step.condition:  # Nested ones share the guess, or the innermost would outweigh all.
            iterations = min(ix.high(step.length), assumed)
            yield from kernel_calls(step.body, times * iterations, assumed // max(iterations, 1))
        else:
            yield from kernel_calls(step.body, times * ix.high(step.length), assumed)


def count_runs(steps: Sequence[Step]) -> Counter[str]:
    """By the key of each region."""
    runs = Counter[str]()
    for call, times in kernel_calls(steps):
        runs[call.region.key] += times
    return runs
