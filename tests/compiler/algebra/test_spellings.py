"""How a program is written does not decide whether its one-pass form is found."""

from functools import partial

import numpy as np
import pytest
from support.cases import sample
from support.spellings import OF_SCORES, softmax, total
from support.steering import assert_close, first_form, in_float64, passes, regions, steered
from support.stepwise import extractions

import lumora as lm
from lumora.graph import trace

KEYS = 1024
ATTENTIONS = {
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


@pytest.mark.parametrize("name", ATTENTIONS)
def test_one_pass(name):
    assert_one_pass(ATTENTIONS[name], *operands(256, KEYS))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_every_form_keeps_the_numbers(name):
    """The forms are evaluated in NumPy. The tests of the rules compile theirs."""
    arrays = operands(5, 70)
    graph = trace(partial(ATTENTIONS[name], lm), *arrays)
    results = list(extractions(graph, dict(zip(graph.inputs, arrays, strict=True)), {}))
    assert len(results) > 1, "nothing was rewritten"
    for (result,) in results:
        assert_close(result, in_float64(ATTENTIONS[name], *arrays))


@pytest.mark.parametrize(
    ("dtype", "epsilon"), [(lm.float64, 2.0**-52), (lm.float16, 2.0**-13), (lm.bfloat16, 2.0**-10)]
)
def test_other_types(dtype, epsilon):
    """Halves are computed in float32, so they are held to 4 of their own roundings, not 32."""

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
