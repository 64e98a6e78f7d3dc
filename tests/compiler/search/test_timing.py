"""How candidates are timed and judged, and what the user sees meanwhile."""

import io
import random
import sys
import threading
from contextlib import closing
from math import inf

import numpy as np
import pytest

import lumora as lm
from lumora.compiler.backend import open_backend
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search import progress
from lumora.compiler.search.benchmark import in_turns
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.fusion_search import FusionSpace
from lumora.compiler.search.program_search import ProgramSearch
from lumora.compiler.search.race import race
from lumora.graph import dtypes, trace
from lumora.graph.rewriting import inline_calls


def context_for(function, *arrays):
    graph = inline_calls(trace(function, *arrays))
    return closing(SearchContext(Pipeline(graph, {}, open_backend("cpu", 2))))


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.05, 0, 5), (1, 0, 25), (0.8, 950, 1000)])
def test_noise_seldom_wins_a_race(ratio, least, most):
    rng = random.Random(0)

    def sample():
        return [[x * rng.lognormvariate(0, 0.07) for _ in range(7)] for x in (1, ratio)]

    assert least <= sum(race(sample, 0.98).has_won for _ in range(1000)) <= most


@pytest.mark.parametrize(("seconds", "runs"), [(2e-2, 1), (4e-3, 2 + 15)])
def test_a_loser_is_stopped_early(seconds, runs):
    calls = []
    in_turns([lambda _: 1e-3, lambda repeats: calls.append(repeats) or seconds], 0.1)
    assert len(calls) == runs


def test_an_excerpt_computes_its_share_of_a_long_kernel():
    ones = np.ones((256, 256), np.float32)
    with context_for(lambda a, b: a @ b, ones, ones) as context:
        (tuner,) = FusionSpace(context, inf)({}).runs
        candidate = tuner.space({"tile a0": 32, "tile a1": 32})
        (brief,) = tuner.builder.excerpts([candidate], seconds=1e-3)
        (trial,) = tuner.builder.excerpts([candidate], seconds=0.024)
    out, backend = np.zeros_like(ones), context.backend
    memory = [backend.empty((trial.plan.arena_bytes,), dtypes.uint8), out, ones, ones]
    backend.load(trial.plan, trial.binaries, trial.scratch_bytes, memory)([], [])
    assert brief.share == 1
    assert np.mean(out == 256) == trial.share == 1 / 8


def test_a_whole_program_is_timed_without_changing_its_state():
    weight, total = np.ones((96, 96), np.float32), lm.State(np.zeros(96, np.float32))

    def step(ids):
        rows = lm.take(lm.asarray(weight), ids, axis=0) @ weight.T
        total.value = total.value + lm.sum(rows, axis=0)
        return lm.max(rows, axis=1)

    with context_for(step, np.arange(8)) as context:
        space = FusionSpace(context, inf)
        search = ProgramSearch(space, space({}), context)
        (samples,) = context.sandbox.ask(search._problem, 60, "time", [search._build(space({}))], 0)
    assert min(samples) > 0
    assert not total.array.any()


def test_a_terminal_shows_the_compile_and_then_the_gain(injected, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            for wanted, event in seen.items():
                if wanted in text:
                    event.set()
            return len(text)

    def seconds(region, trial):
        if injected.timings == 8:  # This is in the second round.
            assert seen["2.00x faster"].wait(20)
        return times.setdefault(trial.code, 1e-3 if times else 2e-3)

    def slow_fuse(*args):
        assert seen["Compiling"].wait(20)
        return fuse(*args)

    seen, times = {x: threading.Event() for x in ("Compiling", "2.00x faster")}, {}
    injected.seconds, fuse = seconds, Pipeline.fuse
    monkeypatch.setattr(Pipeline, "fuse", slow_fuse)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.02)
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    ones = np.ones((96, 96), np.float32)
    lm.compile(lambda a, b: a @ b, search=10, threads=2).prepare(ones, ones)
    assert all(event.is_set() for event in seen.values())
