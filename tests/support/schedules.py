"""Compiling with schedules of the test's choosing, in place of the cost model's."""

import random
import shutil

from lumora.compiler.search import region_tuner
from lumora.storage import cache_folder


def force(monkeypatch, pick):
    """Have `pick(space)` choose each region's candidate."""
    shutil.rmtree(cache_folder() / "plans", ignore_errors=True)
    monkeypatch.setattr(region_tuner, "descend", lambda space, *_: pick(space))


def at_random(seed):
    def pick(space):
        rng, asked = random.Random(seed), {}
        while True:
            candidate = space(asked)
            undecided = [name for name in candidate.options if name not in asked]
            if not undecided:
                return candidate
            asked = asked | {undecided[0]: rng.choice(candidate.options[undecided[0]])}

    return pick
