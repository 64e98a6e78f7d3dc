"""Attention as users write it is one pass on every back end, and right."""

import numpy as np
import pytest
from support import schedules
from support.kernels import normal, softmax

import lumora as lm

KEYS = 300
BIASES = {
    "plain": lambda xp, s: s,
    "causal": lambda xp, s: xp.where(xp.arange(KEYS) <= 2 * xp.arange(136)[:, None], s, -np.inf),
    "first block masked": lambda xp, s: xp.where(xp.arange(KEYS) >= 200, s, -np.inf),
    "capped": lambda xp, s: 5 * xp.tanh(s / 5),
    "near 1e4": lambda xp, s: s + 1e4 * xp.astype(xp.arange(KEYS) % 2, s.dtype),
}


def attention(bias):
    def attend(q, k, v):
        scores = bias(lm, q.astype(lm.float32) @ k.astype(lm.float32).mT / 8)
        return lm.softmax(scores).astype(v.dtype).astype(lm.float32) @ v.astype(lm.float32)

    return attend


def check(compiled, bias, dtype, rows=136, keys=KEYS, tolerance=None):
    """Compares with NumPy, and gives the arguments that it used."""
    q, k, v = (normal(2, n, d).astype(dtype) for n, d in [(rows, 64), (keys, 64), (keys, 40)])
    wide_q, wide_k, wide_v = (x.astype(float) for x in (q, k, v))
    expected = softmax(bias(np, wide_q @ wide_k.mT / 8)) @ wide_v
    # The weights are rounded once, to `dtype`.
    tolerance = tolerance or {lm.float32: 2e-6, lm.float16: 2.0**-11, lm.bfloat16: 2.0**-8}[dtype]
    error = np.linalg.norm(np.asarray(compiled(q, k, v)) - expected)
    assert error <= tolerance * np.linalg.norm(expected)
    return q, k, v


@pytest.mark.parametrize("name", BIASES)
def test_variants(device, name):
    """A float32 near 1e4 is a multiple of 2^-10, and a weight is then no more exact than that."""
    compiled = lm.compile(attention(BIASES[name]), device=device)
    check(compiled, BIASES[name], lm.float32, tolerance=2.0**-10 if "1e4" in name else None)


@pytest.mark.parametrize("dtype", [lm.float32, lm.bfloat16])
def test_a_subnormal_weight_of_a_huge_value_counts(cuda, dtype):
    q, k, v = (np.zeros((n, 64), dtype) for n in (128, 512, 512))
    q[:, 0], k[:, 0], k[300, 0] = 8, -90, 0
    v[[5, 400]] = 1e38  # One comes before the largest score, and one after it.
    found = lm.compile(attention(BIASES["plain"]), device=cuda)(q, k, v)
    # A subnormal bfloat16 weight has fewer bits: this one has four.
    tolerance = 1e-4 if dtype == lm.float32 else 2.0**-4
    np.testing.assert_allclose(found, 2 * np.exp(-90) * float(v[5, 0]), tolerance)


@pytest.mark.parametrize("name", ["plain", "causal"])
@pytest.mark.parametrize(
    ("instruction", "dtype"),
    [("group_mma 8x1", lm.bfloat16), ("warp_mma 8x1", lm.float16), ("warp_mma 2x4", lm.bfloat16)],
)
def test_both_products_on_tensor_cores(monkeypatch, cuda, name, instruction, dtype):
    schedule = {"tile a1": 128, "block1 size": 64, "split": 0}
    schedule |= dict.fromkeys(["sum1 instruction", "sum2 instruction"], instruction)
    schedules.force(monkeypatch, lambda space: space(schedule))
    compiled = lm.compile(attention(BIASES[name]), device=cuda)
    (kernel,) = compiled.report(*check(compiled, BIASES[name], dtype)).kernels
    assert "repair" in kernel.rules
    assert kernel.tiles.count("_mma") == 2
    # With whole rows in each warp, the scores never leave the registers.
    assert (" shared[128, " in kernel.tiles.replace("shared[128, 72]", "")) == (
        "2x4" in instruction
    )


@pytest.mark.parametrize("unmasked", [True, False])
def test_blocks_that_no_mask_touches_may_have_their_own_code(monkeypatch, cuda, unmasked):
    schedule = {"tile a1": 64, "block1 size": 32, "split": 0}

    def pick(space):
        names = [name for name in space(schedule).options if name.endswith("unmasked")]
        assert names
        return space(schedule | dict.fromkeys(names, unmasked))

    schedules.force(monkeypatch, pick)
    check(lm.compile(attention(BIASES["causal"]), device=cuda), BIASES["causal"], lm.bfloat16)


@pytest.mark.parametrize("split", [0, 128])
def test_one_query_at_any_length(monkeypatch, device, split):
    schedules.force(monkeypatch, lambda space: space({"split": split}))
    keys = lm.Dim("keys", 1000, buckets=())
    compiled = lm.compile(
        attention(BIASES["plain"]), device=device, dynamic=[{}, {1: keys}, {1: keys}]
    )
    for length in (1, 127, 129, 1000):
        arrays = check(compiled, BIASES["plain"], lm.float32, 1, length)
    report = compiled.report(*arrays)
    assert device == "xla" or report.kernels[0].phases == 1 + bool(split)  # XLA has its own.
