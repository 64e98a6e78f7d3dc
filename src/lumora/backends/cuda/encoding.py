"""Encodes a plan as the 64-bit words that `plan.h` interprets.

The words form steps, each of which starts with its kind and its length. A block copies `WINDOW`
words at a time to shared memory. As it does, it resolves relocations: the top 16 bits of a word may
name a value to add to the rest, from the call's words or from the state of a loop.

Kernels wait for each other through counters, one for each band of a run's tiles. Counters are never
reset, so a step also has an epoch: the number of times that it has been executed before.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from lumora.backends.cuda.tuning import MAX_PREFETCHES
from lumora.backends.gpu.hardware import LINE_BYTES, THREADS
from lumora.compiler.ir.plan import MAX_BANDS, KernelRun, Plan, PlanLoop
from lumora.errors import LumoraError

# These mirror `plan.h`.
JOIN, JUMP, ENTER, NEXT, TEST, END, FIRST_KERNEL = range(7)  # The kinds of step.
ERROR, LAUNCHES, FIRST_SIZE = range(3)  # Positions in a call's words.
WINDOW = 2 * THREADS
_LENGTH, _TARGET, _AFTER, _JUMP_WORDS = 1, 2, 6, 7  # Positions in a step that jumps, and its size.
_LOOP_WORDS = 3  # A loop's state: its iteration, and its iterations and tests over all launches.
_COUNTER_BYTES = 8 * MAX_BANDS  # For each run.
_MAX_WAITS = 32  # In one step, so that it fits in a window. Any more go into JOIN steps.
_MAX_BAND_FACTOR = 1 << 24  # Bands are computed in 32 bits. Past this, a wait is for all of them.


def _from_call(position: int, offset: int = 0) -> int:
    return position << 48 | offset


def _from_loop(position: int) -> int:
    return 1 << 63 | position << 48


def _jump(kind: int, target: int = 0, count: int = 0, index: int = 0, state: int = 0) -> list[int]:
    """A step that goes to `target` while the loop's `index` is below `count`, or else leaves."""
    return [kind, 0, target, count, index, state, 0]


class _EncodedWait(NamedTuple):
    """A `Wait`, with the address and the number of the awaited run's counters."""

    counters: int
    bands: int
    step: int = 0
    first: int = 0
    last: int = 0
    width: int = 0


class EncodedRun(NamedTuple):
    kernel: int
    start: int  # The position of its step.
    dependencies: list[int]  # Earlier runs.


def counter_words(steps: Sequence[KernelRun | PlanLoop]) -> int:
    """Each run, and each loop that may end early, has its counters in cache lines of its own."""
    inner = sum(counter_words(step.body) for step in steps if isinstance(step, PlanLoop))
    return inner + MAX_BANDS * sum(isinstance(s, KernelRun) or bool(s.condition) for s in steps)


class PlanEncoder:
    """Fills `words`, and lists the `runs` for a launcher that makes a graph of them.

    `addresses` has None for each slot that a call fills. `counters` is the address of the counters.
    """

    def __init__(
        self, plan: Plan, addresses: Sequence[int | None], counters: int, prefetch_bytes: int
    ) -> None:
        self._addresses, self._next_counters = addresses, counters
        self._prefetch_bytes = prefetch_bytes
        per_call = [slot for slot, address in enumerate(addresses) if address is None]
        self._positions = {slot: i for i, slot in enumerate(per_call, FIRST_SIZE + plan.size_count)}
        self._sizes = [_from_call(FIRST_SIZE + i) for i in range(plan.size_count)]
        self.words: list[int] = []
        self.runs: list[EncodedRun] = []
        self.loop_words = self._window_start = 0
        self._encode_steps(plan.steps, epoch=_from_call(LAUNCHES), ends_launch=True)
        self._add([END, 0])
        self.words += [0] * WINDOW  # A block always reads a whole window.

    def _add(self, step: list[int]) -> int:
        """Returns the step's position. It has to fit in its window, with a jump to the next one."""
        if len(step) + _JUMP_WORDS > WINDOW:
            raise LumoraError("a kernel reads too many arrays for a GPU: stack some of them")
        if len(self.words) + len(step) + _JUMP_WORDS > self._window_start + WINDOW:
            self._window_start = len(self.words) + _JUMP_WORDS
            self.words += _jump(JUMP, self._window_start)
        step[_LENGTH] = len(step)
        self.words += step
        return len(self.words) - len(step)

    def _encode_steps(
        self, steps: Sequence[KernelRun | PlanLoop], epoch: int, ends_launch: bool = False
    ) -> None:
        runs: list[KernelRun] = []
        for step in steps:
            if isinstance(step, KernelRun):
                runs.append(step)
            else:
                self._encode_runs(runs, epoch, joins=True)
                self._encode_loop(step)
                runs = []
        self._encode_runs(runs, epoch, joins=not ends_launch)

    def _encode_loop(self, loop: PlanLoop) -> None:
        state, count = self.loop_words, self._sizes[loop.length]
        self.loop_words += _LOOP_WORDS
        self._sizes[loop.counter] = _from_loop(state)
        enter = self._add(_jump(ENTER, count=count, state=state))
        self._window_start = body = len(self.words)
        if loop.condition:  # A test has the condition's address and a counter in those two fields.
            self._add(_jump(TEST, self._address(loop.condition), self._next_counters, state=state))
            self._next_counters += _COUNTER_BYTES
        self._encode_steps(loop.body, epoch=_from_loop(state + 1))
        repeat = self._add(_jump(NEXT, body, count, _from_loop(state), state))
        self._window_start = after = len(self.words)
        self.words[enter + _TARGET] = body
        self.words[enter + _AFTER] = self.words[repeat + _AFTER] = after
        if loop.condition:
            self.words[body + _AFTER] = after

    def _encode_runs(self, runs: list[KernelRun], epoch: int, joins: bool) -> None:
        """With `joins`, every block then waits until all of the runs are complete."""
        counters = [self._next_counters + _COUNTER_BYTES * i for i in range(len(runs))]
        self._next_counters += _COUNTER_BYTES * len(runs)
        bands = [MAX_BANDS if run.band_size else 1 for run in runs]
        edges = [(i - wait.back, wait) for i, run in enumerate(runs) for wait in run.waits]
        awaited, first_run = {j for j, _ in edges}, len(self.runs)

        def encode_wait(j: int, band: Sequence[int] = ()) -> _EncodedWait:
            if any(abs(x) >= _MAX_BAND_FACTOR for x in band):
                band = ()
            return _EncodedWait(counters[j], bands[j], *(x % 2**32 for x in band))

        for i, (run, prefetches) in enumerate(zip(runs, self._prefetches(runs), strict=True)):
            waits = [encode_wait(i - back, band) for back, *band in run.waits]
            waits.sort(key=lambda wait: not wait.width)  # `plan.h` expects banded waits first.
            self._join([_EncodedWait(x.counters, x.bands) for x in waits[_MAX_WAITS:]], epoch)
            del waits[_MAX_WAITS:]
            signalled = bands[i] if joins or i in awaited else 0
            step = [FIRST_KERNEL + run.kernel, 0, epoch, counters[i], signalled, run.band_size]
            step += [len(waits), len(prefetches), len(run.operands), *chain(*waits, *prefetches)]
            step += [*map(self._address, run.operands), *(self._sizes[n] for n in run.sizes)]
            dependencies = sorted({first_run + i - wait.back for wait in run.waits})
            self.runs.append(EncodedRun(run.kernel, self._add(step), dependencies))
        if joins:
            implied = {j for j, wait in edges if not wait.width}  # A later run waits for all of it.
            self._join([encode_wait(j) for j in range(len(runs)) if j not in implied], epoch)

    def _join(self, waits: list[_EncodedWait], epoch: int) -> None:
        """A JOIN has the header of a run, but only waits."""
        for start in range(0, len(waits), _MAX_WAITS):
            some = waits[start : start + _MAX_WAITS]
            self._add([JOIN, 0, epoch, 0, 0, 0, len(some), 0, 0, *chain(*some)])

    def _address(self, operand: tuple[int, int]) -> int:
        slot, offset = operand
        address = self._addresses[slot]
        return _from_call(self._positions[slot], offset) if address is None else address + offset

    def _prefetches(self, runs: list[KernelRun]) -> Iterator[list[tuple[int, int]]]:
        """For each run, an address and a number of cache lines for each prefetch that it issues.

        A run fetches what is still missing of the next `prefetch_bytes` of weights, its own first.
        A kernel reads its weights side by side, so the same fraction of each is fetched.
        """
        totals = [sum(nbytes for _, nbytes in run.streams) for run in runs]
        fetched = [0] * len(runs)
        for i in range(len(runs)):
            prefetches, budget = list[tuple[int, int]](), self._prefetch_bytes
            for j, run in enumerate(runs[i : i + MAX_PREFETCHES], i):
                wanted = min(budget, totals[j])
                budget -= wanted
                if wanted <= fetched[j] or len(prefetches) + len(run.streams) > MAX_PREFETCHES:
                    continue
                for operand, nbytes in run.streams:
                    start = nbytes * fetched[j] // totals[j] // LINE_BYTES
                    end = nbytes * wanted // totals[j] // LINE_BYTES
                    if end > start:
                        address = self._address(run.operands[operand]) + LINE_BYTES * start
                        prefetches.append((address, end - start))
                fetched[j] = wanted
            yield prefetches
