from functools import partial

import pytest

from lumora.compiler.backend import Limits
from lumora.compiler.search import autotune, context, program_search, region_tuner
from lumora.compiler.search.benchmark import Accuracy, Benchmark
from lumora.compiler.search.sandbox import Sandbox
from lumora.storage import cache_folder


@pytest.fixture(autouse=True)
def new_cache(tmp_path, monkeypatch):
    """Moves to a cache without records or plans, now and at each call. Binaries stay shared."""
    kernels = cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)

    def move(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernels").symlink_to(kernels)
        monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / name))

    move("cache")
    return move


class Clock:
    """The search's time, in which a second passes for each candidate that is first timed."""

    def __init__(self):
        self.now = 0.0
        self.timed = set()
        self.timings = 0

    def monotonic(self):
        return self.now

    def count(self, trial):
        if trial.code not in self.timed:
            self.timed.add(trial.code)
            self.now, self.timings = self.now + 1, self.timings + 1

    def seconds(self, region, trial):
        """What a candidate is said to take. Tests replace this."""
        return 1e-3

    def program_seconds(self, trial):
        """Likewise for a whole program."""
        return 1e-3


@pytest.fixture
def clock(monkeypatch):
    """The search's time follows its timings, whatever the machine does."""
    clock, ask = Clock(), Sandbox.ask

    def counted(sandbox, problem, timeout, method, *args):
        if method == "time":
            clock.count(getattr(args[0][-1], "trial", args[0][-1]))
        return ask(sandbox, problem, timeout, method, *args)

    monkeypatch.setattr(Sandbox, "ask", counted)
    monkeypatch.setattr("lumora.runtime.plan_cache.cached_limits", lambda _: Limits(1e10, 1e11, 2))
    for module in (autotune, context, program_search, region_tuner):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def injected(clock, monkeypatch):
    """Nothing is built for the search or run: all pass the check, and take what `clock` says."""

    def ask(sandbox, problem, timeout, method, *args):
        if method == "check":
            return Accuracy(1e-7, 2e-7)
        if problem.func is Benchmark:
            trials, seconds = args[0], partial(clock.seconds, problem.args[1])
        else:
            trials, seconds = [x.trial for x in args[0]], clock.program_seconds
        samples = [[seconds(trial) for _ in range(7)] for trial in trials]
        clock.count(trials[-1])
        return samples

    monkeypatch.setattr(Sandbox, "ask", ask)
    monkeypatch.setattr(Sandbox, "prepare", lambda *_: None)
    monkeypatch.setattr(context.SearchContext, "try_to_build", lambda _, sources: tuple(sources))
    return clock
