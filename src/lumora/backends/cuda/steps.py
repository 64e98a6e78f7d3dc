"""A plan as the words that `launch.h` reads."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from lumora.compiler.ir.plan import MAX_BANDS, KernelRun, Plan, PlanLoop, Wait
from lumora.errors import LumoraError

JOIN, JUMP, ENTER, NEXT, TEST, END, FIRST_KERNEL = range(7)
WINDOW = 512  # The words that a block holds at once.
LAUNCHES, FIRST_VALUE = 1, 2  # In a call's words. The first is the error word.
_JUMP_WORDS = 7
_MOST_WAITS = 32
_MOST_PREFETCHES = 16
_LINE = 128


def _of_call(position: int, offset: int = 0) -> int:
    return position << 48 | offset


def _of_loop(position: int) -> int:
    return 1 << 63 | position << 48


class Started(NamedTuple):
    """A run, where its words begin, and the earlier runs that it waits for."""

    kernel: int
    start: int
    after: list[int]


def counter_words(steps: Sequence[KernelRun | PlanLoop]) -> int:
    """The counters of different runs, and of loops' conditions, lie in different lines."""
    inner = sum(counter_words(step.body) for step in steps if isinstance(step, PlanLoop))
    return inner + MAX_BANDS * sum(isinstance(s, KernelRun) or bool(s.condition) for s in steps)


class Encoder:
    """`addresses` has None for each slot that a call fills. Those follow the sizes in its words.

    Each run asks for the weights in the `lookahead` bytes from its own on.
    """

    def __init__(
        self, plan: Plan, addresses: Sequence[int | None], counters: int, lookahead: int
    ) -> None:
        self.addresses, self.counters, self.lookahead = addresses, counters, lookahead
        opened = [slot for slot, address in enumerate(addresses) if address is None]
        self.positions = {slot: i for i, slot in enumerate(opened, FIRST_VALUE + plan.size_count)}
        self.sizes = [_of_call(FIRST_VALUE + i) for i in range(plan.size_count)]
        self.words: list[int] = []
        self.started: list[Started] = []
        self.loop_words = self.window = 0
        self.steps(plan.steps, _of_call(LAUNCHES), is_last=True)
        self.add([END, 0])
        self.words += [0] * WINDOW

    def add(self, step: list[int]) -> int:
        """A step lies whole in its window, with room for the jump to the next one."""
        if len(step) + _JUMP_WORDS > WINDOW:
            raise LumoraError("a kernel reads too many arrays for a GPU: stack some of them")
        if len(self.words) + len(step) + _JUMP_WORDS > self.window + WINDOW:
            self.window = len(self.words) + _JUMP_WORDS
            self.words += [JUMP, 0, self.window, 0, 0, 0, 0]
        step[1] = len(step)
        self.words += step
        return len(self.words) - len(step)

    def steps(
        self, steps: Sequence[KernelRun | PlanLoop], epoch: int, is_last: bool = False
    ) -> None:
        groups = [list(group) for _, group in groupby(steps, lambda s: isinstance(s, KernelRun))]
        for group in groups:
            runs = [step for step in group if isinstance(step, KernelRun)]
            self.runs(runs, epoch, joins=not (is_last and group is groups[-1]))
            for loop in (step for step in group if isinstance(step, PlanLoop)):
                self.loop(loop)

    def loop(self, loop: PlanLoop) -> None:
        state, self.loop_words = self.loop_words, self.loop_words + 3
        self.sizes[loop.counter] = _of_loop(state)
        enter = self.add([ENTER, 0, 0, self.sizes[loop.length], 0, state, 0])
        self.window = body = len(self.words)
        if loop.condition:
            self.add([TEST, 0, self.operand(loop.condition), self.counters, 0, state, 0])
            self.counters += 8 * MAX_BANDS
        self.steps(loop.body, _of_loop(state + 1))
        last = self.add([NEXT, 0, 0, self.sizes[loop.length], _of_loop(state), state, 0])
        self.window = len(self.words)
        for jump in (enter, last):
            self.words[jump + 2], self.words[jump + 6] = body, self.window
        if loop.condition:
            self.words[body + 6] = self.window

    def runs(self, runs: list[KernelRun], epoch: int, joins: bool) -> None:
        """If it `joins`, every block then waits until all of them are complete."""
        first, self.counters = self.counters, self.counters + 8 * counter_words(runs)
        awaited = {i - wait.back for i, run in enumerate(runs) for wait in run.waits}
        bands = [MAX_BANDS if run.band_size else 1 for run in runs]

        def wait_words(i: int, wait: Wait) -> list[int]:
            is_small = max(map(abs, wait[1:])) < 1 << 24  # Bands are found in 32 bits.
            band = [value % 2**32 * is_small for value in wait[1:]]
            return [first + 8 * MAX_BANDS * (i - wait.back), bands[i - wait.back], *band]

        def join(waits: list[list[int]]) -> None:
            for start in range(0, len(waits), _MOST_WAITS):
                some = waits[start : start + _MOST_WAITS]
                self.add([JOIN, 0, epoch, 0, 0, 0, len(some), 0, 0, *(w for x in some for w in x)])

        earlier = len(self.started)
        for i, (run, ahead) in enumerate(zip(runs, self.prefetches(runs), strict=True)):
            waits = sorted((wait_words(i, wait) for wait in run.waits), key=lambda w: not w[-1])
            join([[*wait[:2], 0, 0, 0, 0] for wait in waits[_MOST_WAITS:]])
            waits, signals = waits[:_MOST_WAITS], joins or i in awaited
            step = [FIRST_KERNEL + run.kernel, 0, epoch, first + 8 * MAX_BANDS * i]
            step += [bands[i] * signals, run.band_size, len(waits), len(ahead), len(run.operands)]
            step += [word for words in (*waits, *ahead) for word in words]
            step += [*map(self.operand, run.operands), *(self.sizes[n] for n in run.sizes)]
            after = sorted({earlier + i - wait.back for wait in run.waits})
            self.started.append(Started(run.kernel, self.add(step), after))
        covered = {i - w.back for i, run in enumerate(runs) for w in run.waits if not w.width}
        join([wait_words(i, Wait(0)) for i in range(len(runs)) if joins and i not in covered])

    def operand(self, operand: tuple[int, int]) -> int:
        slot, offset = operand
        address = self.addresses[slot]
        return _of_call(self.positions[slot], offset) if address is None else address + offset

    def prefetches(self, runs: list[KernelRun]) -> Iterator[list[list[int]]]:
        """For each run, addresses and counts of lines. A run's weights are read side by side."""
        lengths = [sum(nbytes for _, nbytes in run.streams) for run in runs]
        fetched = [0] * len(runs)
        for i in range(len(runs)):
            ranges: list[list[int]] = []
            room = self.lookahead
            for j in range(i, min(i + _MOST_PREFETCHES, len(runs))):
                wanted = min(room, lengths[j])
                if wanted > fetched[j] and len(ranges) + len(runs[j].streams) <= _MOST_PREFETCHES:
                    for operand, nbytes in runs[j].streams:
                        start, end = (
                            nbytes * n // lengths[j] // _LINE for n in (fetched[j], wanted)
                        )
                        address = self.operand(runs[j].operands[operand]) + _LINE * start
                        ranges += [[address, end - start]] * (end > start)
                    fetched[j] = wanted
                room -= wanted
            yield ranges
