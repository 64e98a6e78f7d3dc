"""How a program is written does not decide whether its one-pass form is found."""

import numpy as np
import pytest
from support.cases import sample
from support.spellings import OF_SCORES, softmax, total
from support.steering import assert_close, first_form, in_float64, passes, regions, steered

import lumora as lm

KEYS = 1024
WHOLE = {
    name: lambda xp, q, k, v, keep, formula=formula: formula(xp, q @ k.mT, v, keep)
    for name, formula in OF_SCORES.items()
} | {
    "scale in the queries": lambda xp, q, k, v, keep: softmax(xp, (q * 0.3) @ k.mT) @ v,
    "transposed scores": lambda xp, q, k, v, keep: softmax(xp, (k @ q.mT).mT) @ v,
    "grouped heads": lambda xp, q, k, v, keep: (
        softmax(xp, q @ xp.repeat(k[:2], 2, axis=0).mT) @ xp.repeat(v[:2], 2, axis=0)
    ),
}


def operands(queries, keys, dtype=np.float32):
    q, k, v = (sample((4, n, 8), dtype, seed) for seed, n in enumerate((queries, keys, keys)))
    return q, k, v, sample((queries, keys), lm.bool)


def assert_one_pass(formula, *arrays):
    """No result as long as the keys is stored, and the one kernel that sweeps them does so once."""
    found = regions(formula, *arrays)
    assert all(KEYS not in region.buffers[0].shape for region in found)
    assert sum(passes(first_form(region).region, KEYS) for region in found) == 1


@pytest.mark.parametrize("name", WHOLE)
def test_one_pass(name):
    assert_one_pass(WHOLE[name], *operands(256, KEYS))


@pytest.mark.parametrize("name", [name for name in WHOLE if name not in OF_SCORES])
def test_numbers(name):
    """Those of the other spellings are checked with the rules, whose kernels they share."""
    arrays = operands(5, 70)
    assert_close(steered(WHOLE[name], *arrays)(*arrays), in_float64(WHOLE[name], *arrays))


@pytest.mark.parametrize(
    ("dtype", "epsilon"), [(lm.float64, 2.0**-52), (lm.float16, 2.0**-13), (lm.bfloat16, 2.0**-10)]
)
def test_other_types(dtype, epsilon):
    """Halves are carried in float32, so they are held to 4 of their own roundings, not 32."""

    def formula(xp, q, k, v):
        return (lm.softmax(q @ k.mT / 4) if xp is lm else softmax(xp, q @ k.mT / 4)) @ v

    assert_one_pass(formula, *operands(256, KEYS, dtype)[:3])
    arrays = operands(5, 70, dtype)[:3]
    assert_close(steered(formula, *arrays)(*arrays), in_float64(formula, *arrays), epsilon)


def test_a_norm_joins_the_product_after_it():
    def formula(xp, x, gain, w):
        return (x / xp.sqrt(total(x * x) / KEYS + 1e-6) * gain) @ w

    arrays = sample((4, KEYS)), sample(KEYS, seed=1), sample((KEYS, 16), seed=2)
    assert_one_pass(formula, *arrays)
    assert_close(steered(formula, *arrays)(*arrays), in_float64(formula, *arrays))


def test_variance_keeps_its_two_passes():
    """Squares less the squared mean would cancel, so no rule offers that."""
    x = sample((2, KEYS)) + np.float32(1e3)
    (region,) = regions(lambda xp, x: xp.var(x, axis=-1), x)
    assert passes(first_form(region).region, KEYS) == 2
