"""A policy may answer anything: the passes keep the program right."""

import random
import re
import subprocess
import sys

import numpy as np
import pytest
from support import kernels, schedules

import lumora as lm
from lumora.backends.cpu.policy import CpuPolicy
from lumora.backends.gpu.policy import GpuPolicy
from lumora.compiler.ir.tiles import RegisterTile


@pytest.fixture(autouse=True)
def default_schedules(monkeypatch):
    schedules.force(monkeypatch, lambda space: space({}))


def answer(monkeypatch, policy, **methods):
    for name, method in methods.items():
        monkeypatch.setattr(policy, name, lambda _, *question, method=method: method(*question))


def common_answers(rng):
    """Sizes that no real policy offers, some of them longer than their axes."""
    return {
        "tile_sizes": lambda *_: [rng.choice([3, 11, 21, 10**6])],
        "block_sizes": lambda *_: [rng.choice([7, 50, 10**6])],
        "copy_options": lambda *_: rng.choice([[], [], [True], [False]]),
        "is_worth_sharing": lambda _: rng.random() < 0.5,
    }


@pytest.mark.parametrize("case", [*kernels.FLOATS, kernels.nibbles_by_bytes])
def test_arbitrary_answers_give_numpys_result_on_a_cpu(monkeypatch, case):
    rng = random.Random(case.__name__)

    def register_tile(nest, lanes, choose):
        along = rng.choice([*lanes, None])
        rows = rng.choice([*(axis for axis in nest.axes if axis != along), None])
        counts = ("vectors", "rows", "unroll", "spread", "chains", "dot_unroll")
        tile = RegisterTile(along, lanes.get(along, 1), row_axis=rows)
        return tile._replace(**{name: rng.randint(1, 3) for name in counts})

    answer(monkeypatch, CpuPolicy, **common_answers(rng), register_tile=register_tile)
    answer(monkeypatch, CpuPolicy, epilogue_options=lambda _: [True])
    kernels.check(case, threads=3)


def test_arbitrary_answers_give_numpys_result_on_an_emulated_gpu(monkeypatch):
    rng = random.Random("masked_attention")
    answer(monkeypatch, GpuPolicy, **common_answers(rng))
    answer(monkeypatch, GpuPolicy, reduction_threads=lambda _: [7], pipeline_depths=lambda: [5])
    answer(monkeypatch, GpuPolicy, matmul_limits=lambda *_: (5, 3))
    kernels.check(kernels.masked_attention, device="cuda-emulator")


def test_a_block_is_never_long_enough_to_lose_accuracy(monkeypatch):
    """One float32 accumulator would be wrong by a hundredth."""
    answer(monkeypatch, CpuPolicy, block_sizes=lambda _: [10**9])
    answer(monkeypatch, CpuPolicy, register_tile=lambda *_: RegisterTile())
    x = np.full(1 << 20, 0.1, np.float32)
    np.testing.assert_allclose(lm.compile(lambda x: lm.sum(x))(x), x.sum(dtype=float), rtol=1e-4)


def test_vectors_that_do_not_fit_are_refused(monkeypatch):
    answer(monkeypatch, CpuPolicy, register_tile=lambda nest, *_: RegisterTile(nest.axes[-1], 3))
    with pytest.raises(AssertionError, match="illegal vectors"):
        lm.compile(lambda x: x * 3)(kernels.normal(64))


def test_opening_a_device_imports_no_tiling_policy_or_lowering():
    program = "import sys, lumora.backends.cpu, lumora.backends.gpu.backend; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "lumora.backends.gpu.backend" in modules
    passes = r"lumora\.(compiler\.(fusion|tiling|lowering|policy)|backends\.\w+\.(policy|lowering))"
    assert [x for x in modules if re.match(passes, x)] == []
