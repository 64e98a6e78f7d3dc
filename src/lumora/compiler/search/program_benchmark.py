"""Times whole programs on made-up data, so that no state changes and no weight is packed."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.compiler.backend import Launch, open_backend
from lumora.compiler.executable import Executable
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.search.benchmark import LARGE_BYTES, MAX_COPY_BYTES, Trial, in_turns
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Sizes
from lumora.graph.node import AnyArray, Graph

SMALL_WEIGHT_BYTES = 1 << 14  # These may be indices, masks or limits, so they keep their values.
# Large states of one shape take turns with this many arrays of zeros, which are not filled. A
# second KV cache may not fit in memory. It is enough for the operands of a kernel to differ.
LARGE_STATE_COPIES = 4


class Slot(NamedTuple):
    """What to put into one of a plan's slots."""

    dtype: DType
    shape: tuple[int, ...]  # As it is stored.
    is_weight: bool = False
    terms: int = 1  # About how many of its elements one sum adds up.
    values: Array | None = None
    is_large_state: bool = False


class ProgramTrial(NamedTuple):
    trial: Trial
    slots: list[Slot]  # All but the arena.


def slots_of(executable: Executable, graph: Graph, sizes: Sizes) -> list[Slot]:
    slots = [Slot(x.dtype, ix.concrete(x.shape, sizes)) for x in graph.outputs]
    for node, layout in executable.layouts(graph).items():
        buffer = Buffer("", node.dtype, node.shape, panel=layout)
        slot = Slot(node.dtype, ix.concrete(buffer.stored_shape, sizes))
        if node.op == "weight":
            is_small = layout is None and buffer.nbytes <= SMALL_WEIGHT_BYTES
            terms = max(prod(ix.concrete(node.shape[1:], sizes)), 1)
            values = np.array(node.attr.array) if is_small else None
            slot = slot._replace(is_weight=True, terms=terms, values=values)
        elif node.op == "state":
            slot = slot._replace(is_large_state=buffer.nbytes >= LARGE_BYTES)
        slots.append(slot)
    return slots


class ProgramBenchmark:
    """`launch_sizes` are the graph's dynamic sizes, and then the lengths of its loops."""

    def __init__(self, device: tuple[str, int], launch_sizes: Sequence[int]) -> None:
        self.backend, self.launch_sizes = open_backend(*device), launch_sizes
        self._launches: dict[str, Launch] = {}
        self._states: dict[tuple[DType, tuple[int, ...], int], AnyArray] = {}
        self._weights: dict[tuple[DType, tuple[int, ...]], list[AnyArray]] = {}

    def time(self, programs: Sequence[ProgramTrial], seconds: float) -> list[list[float]]:
        """Samples of each program's time, taken in turns for about that long."""
        wanted = {x.trial.code for x in programs}
        self._launches = {code: x for code, x in self._launches.items() if code in wanted}
        for trial, slots in programs:
            if trial.code not in self._launches:
                memory = [self.backend.empty((trial.plan.arena_bytes,), dtypes.uint8)]
                memory += self._memory(slots)
                launch = self.backend.load(trial.plan, trial.binaries, trial.scratch_bytes, memory)
                self._launches[trial.code] = launch
        return in_turns(
            [partial(self._sample, self._launches[x.trial.code]) for x in programs], seconds
        )

    def _sample(self, launch: Launch, repeats: int) -> float:
        def calls() -> None:
            for _ in range(repeats):
                launch([], self.launch_sizes)

        return self.backend.seconds(calls) / repeats

    def _memory(self, slots: list[Slot]) -> list[AnyArray]:
        """Programs share their weights, and layers do too once there are more than caches hold."""
        nbytes = sum(prod(x.shape) * x.dtype.itemsize for x in slots if x.is_weight)
        layers_per_copy = nbytes // MAX_COPY_BYTES + 1
        memory, seen = [], dict[tuple[DType, tuple[int, ...]], int]()
        large_states = cycle(range(LARGE_STATE_COPIES))
        for slot in slots:
            if slot.is_large_state:
                if (key := (slot.dtype, slot.shape, next(large_states))) not in self._states:
                    # New memory on the CPU is zeros already.
                    zeros = getattr(self.backend, "zeros", self.backend.empty)
                    self._states[key] = zeros(slot.shape, slot.dtype)
                memory.append(self._states[key])
                continue
            if not slot.is_weight or slot.values is not None:
                memory.append(self._filled(slot))
                continue
            kind = slot.dtype, slot.shape
            copies = self._weights.setdefault(kind, [])
            count = max(sum((x.dtype, x.shape) == kind for x in slots) // layers_per_copy, 1)
            seen[kind] = number = (seen.get(kind, -1) + 1) % count
            if number == len(copies):
                copies.append(self._filled(slot))
            memory.append(copies[number])
        return memory

    def _filled(self, slot: Slot) -> AnyArray:
        """Integers are 0, a valid index. Floats keep sums near 1, far from slow subnormals."""
        value = 1 / slot.terms if slot.dtype in dtypes.FLOATS else slot.dtype == dtypes.bool_
        array = self.backend.empty(slot.shape, slot.dtype)
        array[...] = np.full(slot.shape, value, slot.dtype) if slot.values is None else slot.values
        return array
