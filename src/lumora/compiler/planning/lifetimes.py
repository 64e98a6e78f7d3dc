"""Finds when each buffer is live, in waves: runs of kernels that do not depend on one another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lumora.compiler.planning.steps import LoopCall, Step, Storage


@dataclass
class Lifetime:
    first: int
    last: int


def find_lifetimes(
    steps: Sequence[Step], delays_reuse: Callable[[int], bool]
) -> dict[Storage, Lifetime]:
    """A buffer of a size that `delays_reuse` lives for one more wave than it has to."""
    lifetimes: dict[Storage, Lifetime] = {}

    def visit(steps: Sequence[Step], wave: int) -> int:
        """Takes the last wave before `steps`, and gives their last."""
        used_in_wave, written_in_wave = set[Storage](), set[Storage]()
        for step in steps:
            if isinstance(step, LoopCall):
                start, wave = wave + 1, visit(step.body, wave)
                used_in_wave.clear()
                carried = {storage.actual for storage in step.carried}
                for storage, life in lifetimes.items():
                    # What enters a loop, or is carried through it, is needed in every iteration.
                    if life.last >= start and (life.first < start or storage in carried):
                        life.first, life.last = min(life.first, start), wave
                continue
            used = [storage.actual for storage in step.storage]
            written = {used[i] for i in step.written}
            if not used_in_wave or written & used_in_wave or written_in_wave.intersection(used):
                wave, used_in_wave, written_in_wave = wave + 1, set(), set()
            used_in_wave.update(used)
            written_in_wave.update(written)
            for storage in used:
                life = lifetimes.setdefault(storage, Lifetime(wave, wave))
                life.last = wave + 1 if delays_reuse(storage.nbytes) else wave
        return wave

    visit(steps, 0)
    return lifetimes
