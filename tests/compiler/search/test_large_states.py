"""Measuring a program fills only a corner of a large state whose rows are looked up."""

import numpy as np

import lumora as lm
from lumora.compiler.search import benchmark
from lumora.compiler.search.program_benchmark import ProgramBenchmark, slots_of
from lumora.compiler.search.sandbox import Sandbox
from lumora.runtime.compiled import dispatcher_of


def test_kernels_are_checked_and_timed_without_filling_the_table(clock, monkeypatch):
    table, sizes, checks = lm.State.zeros((2, 1 << 18, 32), lm.float32), [], []
    resize = np.resize

    def in_this_process(sandbox, problem, timeout, method, *args):
        result = getattr(problem(), method)(*args)
        checks.extend([result] * (method == "check"))
        clock.now += 1
        return result

    def step(x, written, read):
        table.value = table.value.at[:, written].set(x)
        return lm.sum(table.value[:, read] * x[:, :1], axis=1)

    monkeypatch.setattr(Sandbox, "ask", in_this_process)
    monkeypatch.setattr(Sandbox, "prepare", lambda *_: None)
    monkeypatch.setattr(np, "resize", lambda x, shape: sizes.append(shape) or resize(x, shape))
    arguments = np.ones((2, 3, 32), np.float32), np.arange(3), np.arange(50)
    compiled = lm.compile(step, search=4, threads=1)
    np.testing.assert_array_equal(compiled(*arguments), 3)
    assert checks and None not in checks
    assert max(sizes, key=np.prod) == (2, benchmark.TABLE_ROWS, 32)

    program = dispatcher_of(compiled).prepare(arguments, {})[0].program
    slots = slots_of(program.cached.executable, program.graph, {})
    memory = ProgramBenchmark(("cpu", 1), [])._memory(slots)
    assert [x.any() for x in memory if x.shape == (2, 1 << 18, 32)] == [False]
