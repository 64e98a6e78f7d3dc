"""Runs a plan on a CUDA device, as one megakernel or as a CUDA graph of separate kernels.

A call passes one small block of 64-bit words: the error word, the number of earlier launches, the
dynamic sizes, the addresses of the call's arrays, and then the content of small host arrays.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from lumora.backends.cuda import tuning
from lumora.backends.cuda.device import BlockSize, CudaDevice, GraphNode
from lumora.backends.cuda.encoding import (
    ERROR,
    FIRST_SIZE,
    LAUNCHES,
    EncodedRun,
    PlanEncoder,
    counter_words,
)
from lumora.backends.cuda.printer import print_module
from lumora.backends.cuda.tuning import LaunchMode
from lumora.backends.gpu.hardware import RESERVED_BYTES, THREADS, VECTOR_BYTES
from lumora.backends.gpu.tuning import BLOCKS_PER_MULTIPROCESSOR
from lumora.compiler.backend import Slots, Span
from lumora.compiler.ir.plan import ARENA, KernelRun, Plan
from lumora.graph import DeviceArray, dtypes
from lumora.graph.node import AnyArray
from lumora.storage import cache, cache_entry, digest

_SPAN_WORDS = 4  # A kernel's number, and when a block began to wait, began to work and finished.
_TIMELINE_WORDS = 1 + 4096 * _SPAN_WORDS  # For each block: a count, then room for its spans.
_CALL_WORDS = 12  # This many of a call's words fit in the launch's parameters: see `plan.h`.
_MAP_BYTES = 32 * 128  # Each block's tensor maps: see `ring.h`.


class KernelFacts(NamedTuple):
    """A kernel's launch requirements, read from the compiled module."""

    threads: int
    shared_bytes: int
    tensor_maps: int


class CompiledKernels(NamedTuple):
    sources: Sequence[str]  # Kept to build separate kernels, should a graph be wanted.
    megakernel: Path


class CudaLauncher:
    """A loaded plan. `memory` has an array for each slot, or None where each call brings one.

    With `autotune`, the first call times each launch mode, and the cache remembers the fastest.
    """

    def __init__(
        self,
        device: CudaDevice,
        plan: Plan,
        kernels: CompiledKernels,
        scratch_bytes: int,
        memory: Slots,
        autotune: bool,
    ) -> None:
        self.device, self.plan, self.sources, self._memory = device, plan, kernels.sources, memory
        module = device.load(kernels.megakernel)
        facts = np.empty(1 + len(KernelFacts._fields) * len(kernels.sources), np.int32)
        device.download(device.global_address(module, "lumora_facts"), facts)
        self._checks_indices = plan.may_fail and bool(facts[0])
        rows = facts[1:].reshape(-1, len(KernelFacts._fields))
        self.facts = [KernelFacts(*row) for row in rows.tolist()]
        most = KernelFacts(*np.vstack([rows, (THREADS, RESERVED_BYTES, 0)]).max(axis=0).tolist())
        block = BlockSize(most.threads, most.shared_bytes)
        whole = device.function(module, "lumora_megakernel", block)
        self.megakernel = whole._replace(blocks=max(int(plan.share * whole.blocks), 1))
        max_blocks = BLOCKS_PER_MULTIPROCESSOR * device.gpu.multiprocessors
        self.scratch_bytes = scratch_bytes
        self.scratch = device.empty((max_blocks * scratch_bytes,), dtypes.uint8)
        self.maps = device.empty((max_blocks * _MAP_BYTES * bool(most.tensor_maps),), dtypes.uint8)

        self._first_address = FIRST_SIZE + plan.size_count
        address_end = self._first_address + sum(x is None for x in memory)
        self._first_inline = _vector_aligned(max(address_end, _CALL_WORDS))
        self._words = np.zeros(self._first_inline + tuning.INLINE_ARGUMENT_WORDS, np.uint64)
        self.call_words = device.hold(self._words)
        self._lock = threading.Lock()

        key = digest(kernels.megakernel.name, plan, device.fingerprint)
        self._mode_file = cache_entry("plans", key, ".way")
        mode = cache.read_cached_json(self._mode_file) if autotune else tuning.LAUNCH_MODES[0]
        self._is_tuned = mode is not None
        self._uploaded = _UploadedPlan(self, LaunchMode(*mode or tuning.LAUNCH_MODES[0]), memory)

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        with self._lock:
            on_device, word_count = self._write_call_words(arrays, sizes)
            if not self._is_tuned:
                self._autotune(word_count)
            if spans is None:
                self._start(self._uploaded, word_count)
            else:
                spans += self._run_with_timeline(word_count)
            if any(x.link is None for x in arrays if isinstance(x, DeviceArray)):
                self.device.keep_until_done(on_device)
            if not self._checks_indices:  # Nothing can fail, so the caller need not wait.
                return True
            self.device.download(self.call_words.address, self._words[: ERROR + 1])
            return not self._words[ERROR]

    def _write_call_words(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int]
    ) -> tuple[list[DeviceArray], int]:
        """Returns the device arrays that the words point to, and the number of words in use."""
        on_device, addresses, end = [], [], self._first_inline
        for array in arrays:
            word_count = _vector_aligned(-(-array.nbytes // 8))
            if isinstance(array, DeviceArray) or end + word_count > len(self._words):
                on_device.append(self.device.hold(array))
                addresses.append(on_device[-1].address)
            else:
                np.ndarray(array.shape, array.dtype, self._words, 8 * end)[...] = array
                addresses.append(self.call_words.address + 8 * end)
                end += word_count
        self._words[FIRST_SIZE : FIRST_SIZE + len(sizes)] = sizes
        self._words[self._first_address : self._first_address + len(addresses)] = addresses
        return on_device, end

    def _start(self, uploaded: "_UploadedPlan", word_count: int) -> None:
        self._words[ERROR], self._words[LAUNCHES] = 0, uploaded.launches
        # An upload costs some microseconds, but it is the only way to clear the error word.
        if word_count > _CALL_WORDS or self._checks_indices or uploaded.mode.is_graph:
            self.device.upload_async(self.call_words.address, self._words[:word_count])
            uploaded.launch()
        else:
            parameters = [*uploaded.parameters, 1, *self._words[:_CALL_WORDS].tolist()]
            self.device.launch(self.megakernel, parameters)
        uploaded.launches += 1

    def _autotune(self, word_count: int) -> None:
        """Times each launch mode on this call's arguments, with stand-ins for mutable state."""
        self._is_tuned = True
        runs = [step for step in self.plan.steps if isinstance(step, KernelRun)]
        if len(runs) != len(self.plan.steps) or len(runs) < 2:  # A graph cannot hold a loop.
            return
        memory = list(self._memory)
        for slot in {run.operands[i][0] for run in runs for i in run.written} - {ARENA}:
            if memory[slot] is not None:
                memory[slot] = _zero_words(self.device, memory[slot].nbytes // 8 + 1)
        # Kernels that run side by side in a graph would share their blocks' scratch memory.
        modes = [x for x in tuning.LAUNCH_MODES if not (x.is_graph and self.scratch_bytes)]
        times = {_UploadedPlan(self, mode, memory): list[float]() for mode in modes}
        for _ in range(tuning.TIMING_ROUNDS):
            for candidate, seconds in times.items():
                seconds.append(self.device.seconds(partial(self._start, candidate, word_count)))
        fastest = min(times, key=lambda candidate: median(times[candidate])).mode
        mode = LaunchMode(*cache.write_cached_json(self._mode_file, fastest))
        self._uploaded = _UploadedPlan(self, mode, self._memory)

    def _run_with_timeline(self, word_count: int) -> list[Span]:
        """Always runs the megakernel, whose blocks are the timeline's workers."""
        timeline = _zero_words(self.device, self.megakernel.blocks * _TIMELINE_WORDS)
        mode = self._uploaded.mode._replace(is_graph=False)
        uploaded = _UploadedPlan(self, mode, self._memory, timeline.address)
        self._start(uploaded, word_count)
        spans = []
        for block, words in enumerate(np.asarray(timeline).reshape(-1, _TIMELINE_WORDS)):
            recorded = words[1:].reshape(-1, _SPAN_WORDS)[: words[0]]
            for kernel, start, ready, end in recorded.tolist():
                spans.append(Span(block, kernel, start, ready, is_waiting=True))
                spans.append(Span(block, kernel, ready, end, is_waiting=False))
        return spans


class _UploadedPlan:
    """The encoded plan and its counters on the device, for one launch mode."""

    def __init__(
        self, launcher: CudaLauncher, mode: LaunchMode, memory: Slots, timeline: int = 0
    ) -> None:
        device, plan = launcher.device, launcher.plan
        self.mode, self.launches = mode, 0
        counters = _zero_words(device, counter_words(plan.steps))
        addresses = [None if x is None else x.address for x in memory]
        encoded = PlanEncoder(plan, addresses, counters.address, mode.prefetch_bytes)
        words = device.hold(np.array(encoded.words, np.uint64))
        loops = _zero_words(device, 2 * encoded.loop_words * launcher.megakernel.blocks)
        self._keep_alive = counters, words, loops, memory
        # The fields of `struct Launch`.
        arrays = words, launcher.call_words, loops, launcher.scratch, launcher.maps
        self.parameters = [*(x.address for x in arrays), timeline, encoded.loop_words]
        self.parameters += [launcher.scratch_bytes, _TIMELINE_WORDS, mode.max_in_flight]
        parameters = self.parameters + [0] * (1 + _CALL_WORDS)
        self.launch: Callable[[], None] = partial(device.launch, launcher.megakernel, parameters)
        if mode.is_graph:
            self.launch = device.graph(_graph_nodes(launcher, encoded.runs), parameters)


def _graph_nodes(launcher: CudaLauncher, runs: Sequence[EncodedRun]) -> list[GraphNode]:
    device = launcher.device
    module = device.load(device.build(print_module(launcher.sources, separate=True)))
    functions = [
        device.function(module, f"lumora_kernel{i}", BlockSize(x.threads, x.shared_bytes))
        for i, x in enumerate(launcher.facts)
    ]
    nodes, last_with_maps = [], set[int]()
    for i, run in enumerate(runs):
        dependencies = {*run.dependencies}
        if launcher.facts[run.kernel].tensor_maps:  # Two at once would share the maps' memory.
            dependencies, last_with_maps = dependencies | last_with_maps, {i}
        nodes.append(GraphNode(functions[run.kernel], run.start, sorted(dependencies)))
    return nodes


def _vector_aligned(words: int) -> int:
    return words + -words % (VECTOR_BYTES // 8)


def _zero_words(device: CudaDevice, count: int) -> DeviceArray:
    return device.hold(np.zeros(count, np.uint64))
