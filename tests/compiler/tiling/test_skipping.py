"""Block skipping must not hide a NaN or an infinity that a plain sum multiplies by a mask."""

import numpy as np
import pytest

import lumora as lm

LENGTH = 20_000  # Several blocks, of which only the first is unmasked.
FORMULAS = {
    "loaded": lambda xp, x, mask: xp.sum(x * mask, axis=1),
    "by position": lambda xp, x, mask: xp.sum(x * (xp.arange(LENGTH) < 50), axis=1),
    "squared": lambda xp, x, mask: xp.sum(mask * (x - 2) * (x - 2), axis=1),
    "selected": lambda xp, x, mask: xp.sum(xp.where(mask, x, 0), axis=1),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_masked_sum_treats_a_nan_as_numpy_does(name, device):
    x, mask = np.ones((3, LENGTH), np.float32), np.arange(LENGTH) < 50
    x[0, -1], x[1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = FORMULAS[name](np, x, mask)
    compiled = lm.compile(lambda x, mask: FORMULAS[name](lm, x, mask), device=device)
    np.testing.assert_array_equal(compiled(x, mask), expected)
