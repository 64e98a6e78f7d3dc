import time

import pytest

from lumora.compiler.search import autotune, context, program_search, region_tuner
from lumora.compiler.search.benchmark import Accuracy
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
    """The search's time, which passes only when a candidate is timed."""

    sleep = staticmethod(time.sleep)

    def __init__(self):
        self.now = 0.0
        self.timings = 0

    def monotonic(self):
        return self.now

    def seconds(self, region, trial):
        """What a candidate is said to take. Tests replace this."""
        return 1e-3


@pytest.fixture
def clock(monkeypatch):
    """A second goes by for each timing, whatever the machine does."""
    clock, ask = Clock(), Sandbox.ask

    def counted(sandbox, problem, timeout, method, *args):
        if method == "time":
            clock.now, clock.timings = clock.now + 1, clock.timings + 1
        return ask(sandbox, problem, timeout, method, *args)

    monkeypatch.setattr(Sandbox, "ask", counted)
    for module in (autotune, context, program_search, region_tuner):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def injected(clock, monkeypatch):
    """No candidate runs: each passes the check, and takes what `clock.seconds` says."""

    def ask(sandbox, problem, timeout, method, *args):
        if method == "check":
            return Accuracy(1e-7, 2e-7)
        samples = [[clock.seconds(problem[0], trial)] * 3 for trial in args[0]]
        clock.now, clock.timings = clock.now + 1, clock.timings + 1
        return samples

    monkeypatch.setattr(Sandbox, "ask", ask)
    return clock
