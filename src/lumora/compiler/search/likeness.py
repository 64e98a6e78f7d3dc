"""Finds first guesses for a region among the winners of other regions that are like it."""

import re
from collections.abc import Iterable
from math import log

from lumora.compiler.choices import Kind, Schedule
from lumora.compiler.ir.region import Region
from lumora.compiler.search.candidates import KernelCandidate, ScheduleSpace
from lumora.records.store import Winner
from lumora.storage import digest

MIN_SHARED_DECISIONS = 0.5  # Of those that either of two schedules has.


def family_of(region: Region) -> str:
    """A hash that regions share if they have the same expression, at whatever sizes."""
    text = re.sub(r"\b\d+\b", "#", str(region))
    return digest(text, [buffer.dtype for buffer in region.buffers])[:12]


def most_alike(own: KernelCandidate, seconds: float, winners: Iterable[Winner]) -> list[Schedule]:
    """The schedules with the most decisions in common, and among those the nearest in time.

    The names of its decisions are all that a record says about its kernel, once the hash of its
    region matches nothing.
    """
    ranked = []
    for winner in winners:
        shared = len(own.taken.keys() & winner.schedule.keys())
        overlap = shared / max(len(own.taken) + len(winner.schedule) - shared, 1)
        if overlap >= MIN_SHARED_DECISIONS:
            ranked.append((-overlap, abs(log(winner.seconds / seconds)), winner.schedule))
    return [schedule for *_, schedule in sorted(ranked, key=lambda x: x[:2])]


def adapt(space: ScheduleSpace, schedule: Schedule) -> KernelCandidate:
    """A stored schedule in this space. A size that is not on offer becomes the nearest that is.

    Decisions at their defaults are left out, so that they follow changes to the others.
    """
    full, nearest = space(schedule), {}
    for name, kind in full.decisions.kinds.items():
        size = schedule.get(name)
        if kind is Kind.SIZE and isinstance(size, int) and size > 0 and size != full.taken[name]:
            nearest[name] = min((abs(log(x / size)), x) for x in full.options[name])[1]
    full = space({**schedule, **nearest})
    return space({name: x for name, x in full.taken.items() if x != full.options[name][0]})
