"""Choices that only a GPU has. Other devices ignore them, and give the same results."""

import numpy as np
import pytest
from support import kernels, schedules
from support.kernels import normal

import lumora as lm

INDICES = np.array([3, -1, 7, 3, 0, 10, -8, 5, 3], np.int32)  # Of 11: 3 is -8, and 10 is -1.


@pytest.mark.parametrize("mode", ["set", "add"])
def test_a_parallel_scatter_with_repeated_indices(monkeypatch, device, mode):
    schedules.force(monkeypatch, lambda space: space({"parallel scatter": True}))
    count = lm.Dim("count", len(INDICES), buckets=())
    compiled = lm.compile(
        lambda x, at, rows: getattr(x.at[at], mode)(rows * 2),
        device=device,
        dynamic={"at": {0: count}, "rows": {0: count}},
    )
    x, rows = normal(11, 37), normal(len(INDICES), 37)
    for length in (len(INDICES), 4, 1):
        expected = x.astype(float)
        for at, row in zip(INDICES[:length], rows, strict=False):
            expected[at] = 2 * row + (expected[at] if mode == "add" else 0)
        np.testing.assert_allclose(
            compiled(x, INDICES[:length], rows[:length]), expected, atol=1e-5
        )
    with pytest.raises(IndexError):
        compiled(x, np.array([11, 0, 11], np.int32), rows[:3])
    if "cuda" in device:
        assert compiled.report(x, INDICES, rows).kernels[-1].schedule["parallel scatter"]


@pytest.mark.parametrize("threads", [64, 128])
def test_a_block_with_idle_threads(monkeypatch, cuda, threads):
    schedules.force(monkeypatch, lambda space: space({"producer warp": False, "threads": threads}))
    kernels.check_together([*kernels.FLOATS, kernels.bfloat16_product], device=cuda)


def test_a_block_that_takes_several_tiles(monkeypatch, device):
    def pick(space):
        options = space({"tile a0": 4}).options.get("tiles each", [1])
        return space({"tile a0": 4, "tiles each": max(options)})

    schedules.force(monkeypatch, pick)
    x, matrix = normal(96), normal(3001, 96)
    compiled = lm.compile(lambda x, matrix: matrix @ lm.rms_norm(x, eps=0), device=device)
    np.testing.assert_allclose(
        compiled(x, matrix), matrix @ (x / np.sqrt(np.mean(x * x))), atol=1e-4
    )
    if "cuda" in device:
        assert "tiles at a time" in compiled.report(x, matrix).kernels[-1].schedule_in_words


def test_a_quotient_by_a_constant_is_rounded_as_any_other(device):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38]
    x = np.concatenate([np.arange(-3000, 3000) * 3, normal(2000) * 1e6, special], dtype=np.float32)
    for divisor in np.float32([3, 0.1]):
        with np.errstate(over="ignore"):
            expected = x / divisor
        found = np.asarray(lm.compile(lambda x, by=divisor: x / float(by), device=device)(x))
        if device in ("webgpu", "xla"):  # WGSL allows 2.5 units, and XLA takes the reciprocal.
            np.testing.assert_allclose(found, expected, rtol=3 * 2.0**-23)
        else:
            np.testing.assert_array_equal(found, expected)
            assert np.signbit(found[-7:-5]).tolist() == [False, True]


def test_a_long_maximum_keeps_a_nan(device):
    x = np.ones((2, 70_000), np.float32)
    x[0, 3] = np.nan
    np.testing.assert_array_equal(
        lm.compile(lambda x: lm.max(x, axis=1), device=device)(x), [np.nan, 1]
    )
