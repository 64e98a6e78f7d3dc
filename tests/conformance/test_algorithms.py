"""The algorithms that the laws find run on every back end, and fall back where they must."""

from functools import partial

import numpy as np
import pytest
from support.law_programs import CASES, distance, in_float64, inputs, preferring_laws

import lumora as lm

NAMES = ["two layers", "a state space", "a band", "stuffed zeros", "3x3"]


@pytest.mark.parametrize("name", NAMES)
def test_each_law(name, device):
    law, function, shapes = CASES[name]
    arrays = inputs(shapes)
    with preferring_laws():
        compiled = lm.compile(partial(function, lm), device=device)
        assert distance(compiled(*arrays), in_float64(function, arrays)) < 5e-6
    assert law in compiled.report(*arrays).rules


def test_a_failed_check_changes_no_state_twice(device):
    total = lm.State(np.zeros(20, np.float32))

    def add_product(a, b, v):
        total.value = total.value + a @ b @ v

    a, b, v = inputs([(20, 30), (30, 25), (25,)])
    with preferring_laws():
        compiled = lm.compile(add_product, device=device)
        compiled(a, b, v)
        compiled(a * np.float32(1e-30), b * np.float32(1e15), v * np.float32(1e15))
        compiled(a * np.float32(1e-25), b * np.float32(1e25), v * np.float32(1e20))
    assert distance(total.value, a.astype(float) @ b @ v * (2 + 1e20)) < 1e-5


def test_tiles_under_a_mask_skip_their_sums(device):
    a, b = inputs([(300, 20), (20, 300)])
    compiled = lm.compile(lambda a, b: lm.tril(a @ b, -3), device=device)
    assert distance(compiled(a, b), np.tril(a.astype(float) @ b, -3)) < 1e-6


def test_triangular_products_do_about_half_the_work():
    a, b = inputs([(1536, 1536)] * 2)
    for function in (lambda a, b: lm.tril(a @ b), lambda a, b: lm.triu(a) @ b):
        (kernel,) = lm.compile(function).report(a, b).kernels
        assert kernel.flops < 0.8 * 2 * 1536**3
