"""A plan as the words that `steps.h` describes."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby

from lumora.compiler.ir.plan import MAX_BANDS, KernelRun, PlanLoop

_STRETCH, _REPEAT = range(2)
_NO_CONDITION = (-1, 0)


def encode(
    steps: Sequence[KernelRun | PlanLoop],
    functions: Sequence[tuple[int, int]],
    addresses: Sequence[int | None],
) -> list[int]:
    """`functions` are each kernel's `tile` and `count`; `addresses` each slot's, if it is fixed."""
    words: list[int] = []
    for _, group in groupby(steps, type):
        runs: list[KernelRun] = []
        for step in group:
            if isinstance(step, PlanLoop):
                body = encode(step.body, functions, addresses)
                condition = step.condition or _NO_CONDITION
                words += [_REPEAT, step.counter, step.length, *condition, len(body), *body]
            else:
                runs.append(step)
        if runs:
            body = []
            for run, place in zip(runs, places_in_waves(runs), strict=True):
                body += [*functions[run.kernel], *_fields(run, place, addresses)]
            counters = sum(1 + MAX_BANDS * bool(run.band_size) for run in runs)
            words += [_STRETCH, len(runs), counters, *_NO_CONDITION, len(body), *body]
    return words


def places_in_waves(runs: Sequence[KernelRun]) -> Iterator[int]:
    """A wave is a row of runs of which none waits for another."""
    place = -1
    for run in runs:
        place = 0 if any(wait.back <= place + 1 for wait in run.waits) else place + 1
        yield place


def _fields(run: KernelRun, place: int, addresses: Sequence[int | None]) -> list[int]:
    streams = []
    for operand, nbytes in run.streams:
        slot, offset = run.operands[operand]
        if (address := addresses[slot]) is not None:
            streams.append((address + offset, nbytes))
    counts = map(len, (run.waits, streams, run.operands, run.sizes))
    lists = chain(*run.waits, *streams, *run.operands, run.sizes)
    return [run.kernel, run.band_size, place, *counts, *lists]
