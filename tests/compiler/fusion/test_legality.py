"""The passes alone keep a program right: whatever the policy answers, results stay the same."""

import random
import shutil

import numpy as np
import pytest
from support.kernels import normal
from support.random_graphs import RandomProgram

import lumora as lm
from lumora.compiler.fusion.uses import Preference
from lumora.compiler.policy.fusion import DefaultFusionPolicy
from lumora.compiler.policy.interface import Policy
from lumora.storage import cache_folder

CHANCES_OF_YES = {"always fuse": 0, "at random": 0.3, "always materialise": 1}


@pytest.fixture(params=CHANCES_OF_YES)
def reckless_policy(request, monkeypatch):
    rng = random.Random(0)

    def answer(*_):
        return rng.random() < CHANCES_OF_YES[request.param]

    monkeypatch.setattr(DefaultFusionPolicy, "preference", lambda *_: Preference(answer()))
    for question in ("runs_early", "delays_reuse"):
        monkeypatch.setattr(Policy, question, answer)
    monkeypatch.setattr(Policy, "merges_siblings", lambda *_: True)
    shutil.rmtree(cache_folder() / "plans", ignore_errors=True)
    yield
    shutil.rmtree(cache_folder() / "plans", ignore_errors=True)


@pytest.mark.parametrize("seed", [5, *(pytest.param(x, marks=pytest.mark.slow) for x in range(5))])
def test_a_random_program_is_right(reckless_policy, seed):
    program = RandomProgram(seed)
    results = lm.compile(program, dynamic=program.dynamic)(program.inputs)
    for result, expected in zip(results, program.expected, strict=True):
        expected.assert_matches(result, f"seed {seed}")


def test_a_product_equals_its_own_maximum_somewhere(reckless_policy):
    def ties(a, b):
        scores = a @ b
        rows, columns = (scores == lm.max(scores, axis=i, keepdims=True) for i in (1, 0))
        return lm.sum(rows, axis=1), lm.sum(columns, axis=0)

    for counts in lm.compile(ties)(normal(24, 300), normal(300, 40)):
        np.testing.assert_array_equal(counts, 1)


def test_padding_looks_up_no_index_of_its_own(reckless_policy):
    table, ids = normal(5), np.array([104, 100, 102])
    padded = lm.compile(lambda table, ids: lm.pad(table[ids - 100], [(2, 2)]))
    np.testing.assert_array_equal(padded(table, ids), np.pad(table[ids - 100], 2))
