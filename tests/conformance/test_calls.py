"""What holds between calls: memory that is not shared, lengths, threads and forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lumora as lm


def centred(device, traces):
    """One program for all of these tests, since a new one is slow to build for the emulator."""

    def function(x):
        traces.append(x.shape)
        return x, x * 1, x - lm.max(x, axis=0)

    dynamic = {"x": {0: lm.Dim("rows", max=200, buckets=())}}
    return lm.compile(function, device=device, threads=2, dynamic=dynamic)


def rows(count):
    return np.arange(count * 300, dtype=np.float32).reshape(count, 300)


def is_right(compiled, x):
    return np.array_equal(compiled(x)[2], x - x.max(axis=0))


def test_results_share_memory_with_nothing(device):
    compiled, x = centred(device, []), rows(3)
    same, product, _ = map(np.asarray, compiled(x))
    compiled(-x)
    assert_array_equal(same, rows(3))
    assert_array_equal(product, rows(3))
    product[...] = same[...] = -1
    assert_array_equal(x, rows(3))


def test_threads_share_one_program_for_all_lengths(device):
    compiled = centred(device, traces := [])
    lengths = range(1, 201, 11 if device != "cpu" else 1)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: is_right(compiled, rows(n)), lengths))
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_call_it_or_is_told_why_not(device):
    compiled, x = centred(device, []), rows(200)
    compiled(x)
    if (child := os.fork()) == 0:
        works = False
        try:
            works = is_right(compiled, x)
        except lm.LumoraError as error:
            works = device in ("cuda", "webgpu", "xla") and "after a fork" in str(error)
        finally:
            os._exit(int(not works))
    assert os.waitpid(child, 0)[1] == 0
    assert is_right(compiled, x)
