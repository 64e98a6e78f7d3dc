"""A plan on a device: as one megakernel, or as a graph of separate kernels."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from lumora.backends.cuda import steps
from lumora.backends.cuda.device import Device, Node
from lumora.backends.cuda.printer import print_module
from lumora.backends.gpu.hardware import RESERVED_BYTES, VECTOR_BYTES
from lumora.compiler.backend import Slots, Span
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.errors import LumoraError
from lumora.graph import dtypes
from lumora.graph.device_array import DeviceArray
from lumora.graph.node import AnyArray
from lumora.storage import cache_entry, digest, read_cached_json, write_cached_json

_INLINE_WORDS = 256  # Small arguments travel with the call's other words.
_MOST_SPANS = 4096  # For each block.
_REHEARSALS = 7


class Way(NamedTuple):
    is_graph: bool
    lookahead: int  # Bytes of weights.

    def __str__(self) -> str:
        kind = "graph of kernels" if self.is_graph else "megakernel"
        return f"{kind}, {self.lookahead >> 20} MB ahead"


WAYS = (Way(False, 8 << 20), Way(False, 0), Way(False, 20 << 20), Way(True, 0), Way(True, 8 << 20))


class Binary(NamedTuple):
    sources: tuple[str, ...]
    megakernel: Path


def hold(device: Device, array: AnyArray) -> DeviceArray:
    """What kernels cannot read where it lies is copied, by way of the host."""
    if isinstance(array, DeviceArray):
        if array.link is None and array.device != device.place:
            raise LumoraError(f"an argument lies on GPU {array.device[1]}: move it to GPU 0")
        array = replace(array, link=device) if array.link is None else array
        if array.link is device and array.strides is None and array.address % VECTOR_BYTES == 0:
            return array
    held = device.empty(array.shape, array.dtype)
    held[...] = np.asarray(array)
    return held


class Launcher:
    """A loaded plan. `memory` has an array for each slot, or None where each call brings one."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        binary: Binary,
        scratch_bytes: int,
        memory: Slots,
        rehearse: bool,
    ) -> None:
        self.device, self.plan, self.binary, self.memory = device, plan, binary, memory
        self.module = device.load(binary.megakernel)
        self.has_checks, *self.shared_bytes = self.module.facts(1 + len(binary.sources))
        self.megakernel = self.module.entry(
            "lumora_megakernel", max([RESERVED_BYTES, *self.shared_bytes])
        )
        self.scratch_bytes = scratch_bytes
        self.scratch = device.empty((2 * device.gpu.multiprocessors * scratch_bytes,), dtypes.uint8)
        self._first_slot = steps.FIRST_VALUE + plan.size_count
        self._inline = (self._first_slot + sum(x is None for x in memory) + 1) // 2 * 2
        self._words = np.zeros(self._inline + _INLINE_WORDS, np.uint64)
        self.call = device.empty(self._words.shape, dtypes.uint64)
        self._lock = threading.Lock()
        name = digest(binary.megakernel.name, plan, device.fingerprint)
        self._choice = cache_entry("plans", name, ".way")
        known = read_cached_json(self._choice) if rehearse else WAYS[0]
        self._is_settled = known is not None
        self.issue = _Issue(self, Way(*known or WAYS[0]), memory)

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        with self._lock:
            held, count = self._fill(arrays, sizes)
            if not self._is_settled:
                self._rehearse(count)
            if spans is None:
                self._start(self.issue, count)
            else:
                spans += self._timeline(count)
            if any(x.link is None for x in arrays if isinstance(x, DeviceArray)):
                self.device.keep_until_done(held)
            if not self.has_checks:  # Then the caller need not wait.
                return True
            self.device.download(self.call.address, self._words[:1])
            return not self._words[0]

    def _fill(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int]
    ) -> tuple[list[DeviceArray], int]:
        """Write the call's words. Gives the arrays that they point to, and their number."""
        held, addresses, end = [], [], self._inline
        for array in arrays:
            count = -(-array.nbytes // VECTOR_BYTES) * 2
            if isinstance(array, DeviceArray) or end + count > len(self._words):
                held.append(hold(self.device, array))
                addresses.append(held[-1].address)
            else:
                np.ndarray(array.shape, array.dtype, self._words, 8 * end)[...] = array
                addresses.append(self.call.address + 8 * end)
                end += count
        self._words[steps.FIRST_VALUE : steps.FIRST_VALUE + len(sizes)] = sizes
        self._words[self._first_slot : self._first_slot + len(addresses)] = addresses
        return held, end

    def _start(self, issue: "_Issue", count: int, spans: tuple[int, int] = (0, 0)) -> None:
        self._words[0], self._words[steps.LAUNCHES] = 0, issue.launches
        self.device.send(self.call.address, self._words[:count])
        issue(*spans)

    def _rehearse(self, count: int) -> None:
        """Time each way on this very call, with stand-ins for the states that it changes."""
        self._is_settled, runs = True, [s for s in self.plan.steps if isinstance(s, KernelRun)]
        if len(runs) != len(self.plan.steps) or len(runs) < 2:  # A graph has no loops.
            return
        written = {run.operands[i][0] for run in runs for i in run.written} - {0}
        memory = list(self.memory)
        for slot in (slot for slot in written if memory[slot] is not None):
            memory[slot] = _zeros(self.device, memory[slot].nbytes // 8 + 1)
        # Kernels that run side by side in a graph would share their blocks' scratch memory.
        ways = [way for way in WAYS if not (way.is_graph and self.scratch_bytes)]
        starts = [partial(self._start, _Issue(self, way, memory), count) for way in ways]
        rounds = [[*map(self.device.seconds, starts)] for _ in range(_REHEARSALS)]
        _, best = min(zip(map(median, zip(*rounds, strict=True)), ways, strict=True))
        self.issue = _Issue(self, Way(*write_cached_json(self._choice, best)), self.memory)

    def _timeline(self, count: int) -> list[Span]:
        """Always of the megakernel, whose blocks are the workers."""
        issue = _Issue(self, self.issue.way._replace(is_graph=False), self.memory)
        blocks, words = self.megakernel.blocks, 1 + 4 * _MOST_SPANS
        notes = _zeros(self.device, blocks * words)
        self._start(issue, count, (notes.address, words))
        return [
            span
            for block, own in enumerate(np.asarray(notes).reshape(blocks, words))
            for kernel, start, ready, end in own[1 : 1 + 4 * int(own[0])].reshape(-1, 4).tolist()
            for span in (
                Span(block, kernel, start, ready, True),
                Span(block, kernel, ready, end, False),
            )
        ]


class _Issue:
    """One way to start a plan, with its words and its counters on the device."""

    def __init__(self, launcher: Launcher, way: Way, memory: Slots) -> None:
        self.device = device = launcher.device
        self.way, self.launches, self.megakernel = way, 0, launcher.megakernel
        counters = _zeros(device, steps.counter_words(launcher.plan.steps))
        addresses = [None if x is None else x.address for x in memory]
        encoded = steps.Encoder(launcher.plan, addresses, counters.address, way.lookahead)
        words = hold(device, np.array(encoded.words, np.uint64))
        loops = _zeros(device, encoded.loop_words * self.megakernel.blocks)
        self.arrays = counters, words, loops, memory
        self.places = [x.address for x in (words, launcher.call, loops, launcher.scratch)]
        self.sizes = [encoded.loop_words, launcher.scratch_bytes]
        self.graph: Callable[[], None] | None = None
        if way.is_graph:
            module = device.load(device.build(print_module(launcher.binary.sources, separate=True)))
            entries = [
                module.entry(f"lumora_kernel{i}", n) for i, n in enumerate(launcher.shared_bytes)
            ]
            nodes = [
                Node(entries[kernel], start, after) for kernel, start, after in encoded.started
            ]
            self.graph = device.graph(nodes, [*self.places, 0, *self.sizes, 0])

    def __call__(self, spans: int, span_words: int) -> None:
        if self.graph:
            self.graph()
        else:
            self.device.launch(self.megakernel, [*self.places, spans, *self.sizes, span_words])
            self.launches += 1


def _zeros(device: Device, words: int) -> DeviceArray:
    return hold(device, np.zeros(words, np.uint64))
