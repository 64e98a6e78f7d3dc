"""Measures the most that the processor can read and multiply, with the kernel in `probe.c`.

Another process can only slow a trial down, so each figure is the best of many. Trials are short,
so that some run undisturbed on a busy machine, and interleaved, so that each kind gets quiet times.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, product
from typing import NamedTuple

from lumora.backends.cpu.memory import zero_bytes
from lumora.backends.cpu.toolchain import HEADERS
from lumora.compiler.backend import Launch, Limits, Slots
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.compiler.target import Target
from lumora.graph.dtypes import float32

_MEMORY_BYTES = 512 << 20  # Far more than any cache holds.
_WINDOW_BYTES = _MEMORY_BYTES // 8  # What one trial of main memory reads, in a few milliseconds.
_WORKING_SETS = [1 << n for n in (16, 20, 22, 24, 25, 26, 27)]  # Bytes that a cache may hold.
_MIN_TRIAL_BYTES = 16 << 20  # A trial that reads less would mostly time the workers' wake-up.
# Streams for each thread, and the bytes by which to prefetch. The best differs among processors.
_PATTERNS = list(product((4, 8, 16), (0, 1024)))
_MULTIPLY_ADDS = 4_000_000  # Instructions in a trial: under a millisecond.
_SWEEPS, _ARITHMETIC_TRIALS = 6, 5


class _Trial(NamedTuple):
    """The fields of the kernel's `sizes` that follow the number of tiles."""

    rounds: int
    instruction: int = 0
    start: int = 0
    vectors: int = 0
    streams: int = 0
    ahead: int = 0


def measure_limits(
    target: Target,
    load: Callable[[Plan, str, Slots], Launch],
    stopwatch: Callable[[Callable[[], object]], float],
) -> Limits:
    """`load` builds a plan of one kernel from its source, and `stopwatch` times a call."""
    threads, vector_bytes = target.workers, target.vector_bytes
    chains = target.registers * 3 // 4  # The other registers hold operands and products.
    memory = [zero_bytes(n) for n in (threads * vector_bytes, _MEMORY_BYTES)]
    memory[1].fill(0)  # Untouched pages would all map to the kernel's one zero page.
    count = 1 + len(_Trial._fields)
    plan = Plan([KernelRun(0, [(0, 0), (1, 0)], list(range(count)))], 0, count)
    launch = load(plan, _source(target, chains), memory)

    def seconds(sizes: _Trial) -> float:
        return stopwatch(lambda: launch([], [threads, *sizes]))

    def read_rate(start: int, nbytes: int, streams: int, ahead: int) -> float:
        # Streams of an odd length do not all fall on the same sets of a cache.
        vectors = streams * ((max(nbytes // vector_bytes // threads // streams, 1) - 1) | 1)
        rounds = max(_MIN_TRIAL_BYTES // nbytes, 1)
        sizes = _Trial(rounds, 0, start // vector_bytes, vectors, streams, ahead)
        return rounds * threads * vectors * vector_bytes / seconds(sizes)

    # A dot product does a group of multiply-adds in each lane.
    kinds = [("float32", 1), *((dot.shared.name.lstrip("u"), dot.group) for dot in target.dots)]
    rounds = _MULTIPLY_ADDS // chains
    flops = 2 * threads * rounds * chains * vector_bytes // 4
    bandwidth, peaks = 0.0, defaultdict[str, float](float)
    cached = dict.fromkeys(_WORKING_SETS, 0.0)
    for sweep in range(_SWEEPS):
        for _, (number, (kind, group)) in product(range(_ARITHMETIC_TRIALS), enumerate(kinds)):
            peaks[kind] = max(peaks[kind], group * flops / seconds(_Trial(rounds, number)))
        for nbytes in _WORKING_SETS:  # The first of these two trials fills the caches.
            rates = [read_rate(0, nbytes, *_PATTERNS[sweep % len(_PATTERNS)]) for _ in range(2)]
            cached[nbytes] = max(cached[nbytes], *rates)
        # The windows lie past the working sets, so all of the memory is read between two visits.
        starts = cycle(range(_WORKING_SETS[-1], _MEMORY_BYTES, _WINDOW_BYTES))
        bandwidth = max(bandwidth, *(read_rate(next(starts), _WINDOW_BYTES, *x) for x in _PATTERNS))
    return Limits(bandwidth, peaks.pop("float32"), threads, dict(peaks), list(cached.items()))


def _source(target: Target, chains: int) -> str:
    dots = " ".join(
        f"DOT({number}, {'F' if dot.total == float32 else 'I'}, {dot.name})"
        for number, dot in enumerate(target.dots, 1)
    )
    constants = {"LANES": target.vector_bytes // 4, "CHAINS": chains, "DOTS": dots}
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return definitions + (HEADERS / "probe.c").read_text("utf-8")
