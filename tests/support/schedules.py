"""Compiling with schedules of the test's choosing, in place of the cost model's."""

import random
import shutil

from lumora.compiler.search import fusion_search, region_tuner
from lumora.compiler.search.graph_choices import open_decisions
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


def force_for_graph(monkeypatch, pick):
    """Have `pick(name, options)` choose each layout, and each fusion of a producer."""

    def choose(fused, _):
        return {name: pick(name, own) for name, own in open_decisions(fused).items()}

    shutil.rmtree(cache_folder() / "plans", ignore_errors=True)
    monkeypatch.setattr(fusion_search, "choose_for_graph", choose)
