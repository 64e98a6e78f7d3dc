"""Serialises a plan as the 64-bit words that the thread pool reads. `steps.h` has the layout."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby

from lumora.compiler.ir.plan import MAX_BANDS, KernelRun, PlanLoop

_SEQUENCE, _REPEAT = range(2)
_NO_CONDITION = (-1, 0)


def encode(
    steps: Sequence[KernelRun | PlanLoop],
    functions: Sequence[tuple[int, int]],
    addresses: Sequence[int | None],
) -> list[int]:
    """`functions` are each kernel's `tile` and `count`; `addresses` each slot's, if it is fixed."""
    words: list[int] = []
    for _, (*group,) in groupby(steps, type):
        for loop in (step for step in group if isinstance(step, PlanLoop)):
            body = encode(loop.body, functions, addresses)
            condition = loop.condition or _NO_CONDITION
            words += [_REPEAT, loop.counter, loop.length, *condition, len(body), *body]
        if runs := [step for step in group if isinstance(step, KernelRun)]:
            body = []
            for run, place in zip(runs, places_in_waves(runs), strict=True):
                body += [*functions[run.kernel], *_run_words(run, place, addresses)]
            counters = sum(1 + MAX_BANDS if run.band_size else 1 for run in runs)
            words += [_SEQUENCE, len(runs), counters, *_NO_CONDITION, len(body), *body]
    return words


def places_in_waves(runs: Sequence[KernelRun]) -> Iterator[int]:
    """Each run's position in its wave: a series of runs of which none waits for another."""
    place = -1
    for run in runs:
        place = 0 if any(wait.back <= place + 1 for wait in run.waits) else place + 1
        yield place


def _run_words(run: KernelRun, place: int, addresses: Sequence[int | None]) -> list[int]:
    streams = []  # The weights that an idle worker may prefetch.
    for operand, nbytes in run.streams:
        slot, offset = run.operands[operand]
        if (address := addresses[slot]) is not None:
            streams.append((address + offset, nbytes))
    counts = map(len, (run.waits, streams, run.operands, run.sizes))
    lists = chain(*run.waits, *streams, *run.operands, run.sizes)
    return [run.kernel, run.band_size, place, *counts, *lists]
