"""Shares a device between kernels that are ready at the same time, by the weights that they read.

One after another, each would spread over all workers, and each worker would pay for the start and
the end of every one. For a token's query, key and value projections that is most of their time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.region import Region
from lumora.compiler.planning.steps import KernelCall, LoopCall, Step, Storage
from lumora.compiler.tuning import Tuning

_PARTS = 96  # Shares are rounded down to these, so that like layers still have equal regions.


def share_device(steps: Sequence[Step], tuning: Tuning) -> list[Step]:
    """The same steps, with a `share` for each region that has others beside it."""
    shared = [
        x._replace(body=share_device(x.body, tuning)) if isinstance(x, LoopCall) else x
        for x in steps
    ]
    for wave in _waves(steps, tuning):
        total = sum(_weight_bytes(call.region) for call in wave.values())
        for i, call in wave.items():
            parts = max(_PARTS * _weight_bytes(call.region) // total, 1)
            if parts < _PARTS - 1:
                shared[i] = call._replace(region=replace(call.region, share=parts / _PARTS))
    return shared


def _waves(steps: Sequence[Step], tuning: Tuning) -> Iterator[dict[int, KernelCall]]:
    """Neighbouring calls that read weights and do not depend on one another, by their positions."""
    wave, pending = dict[int, KernelCall](), set[Storage]()  # What is not ready until they end.
    for i, step in enumerate(steps):
        if isinstance(step, LoopCall):
            yield wave
            wave, pending = {}, set()
            continue
        has_weights = _weight_bytes(step.region) > 0
        must_wait = any(x.actual in pending for x in step.storage)
        if must_wait if has_weights else _points(step.region) > tuning.negligible_points:
            yield wave
            wave, pending = {}, set()
        if has_weights:
            wave[i] = step
        if has_weights or must_wait:
            pending.update(step.storage[n].actual for n in step.written)
    yield wave


def _points(region: Region) -> int:
    return max(ex.volume(ex.axes_of(x)) for x in region.exprs)


def _weight_bytes(region: Region) -> int:
    """Of the weights that it sums over. A table whose rows are looked up does not count."""
    summed = ex.walk(x for x in region.exprs if x.op == "sum")
    read = {x.attr.buffer for x in summed if x.op == "load" and not x.parts}
    return sum(buffer.nbytes for buffer in read if buffer.scope == "weight")
