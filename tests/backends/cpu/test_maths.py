"""The maths of each back end, over the whole range of float32."""

import ml_dtypes
import numpy as np
import pytest

import lumora as lm

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 127.9, 128.0, -149.0, -150.5, 65519.9, 65520.0]
# One in every 4,099 bit patterns, and a length that leaves a scalar tail.
EVERYWHERE = np.arange(0, 2**32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32)
VALUES = np.concatenate([np.float32(SPECIAL), EVERYWHERE, np.float32(SPECIAL)])


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < np.finfo(np.float32).tiny)


@pytest.mark.parametrize("name", ["exp2", "log2", "sin", "sqrt"])
def test_within_three_units_in_the_last_place(name, device):
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(VALUES.astype(np.float64))
        rounded = exact.astype(np.float32)
    found = np.asarray(lm.compile(getattr(lm, name), device=device)(VALUES))
    if device in ("webgpu", "xla"):  # Both may take a subnormal for zero.
        kept = ~(is_subnormal(VALUES) | is_subnormal(exact))
        found, exact, rounded = found[kept], exact[kept], rounded[kept]
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (np.abs(found[finite] - exact[finite]) <= 3 * np.spacing(np.abs(rounded[finite]))).all()


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_convert_exactly_as_in_numpy(half, device):
    every_half = np.arange(2**16 + 3).astype(np.uint16).view(half)
    narrowed, widened = lm.compile(
        lambda x, y: (x.astype(half), y.astype(lm.float32)), device=device
    )(VALUES, every_half)
    with np.errstate(all="ignore"):
        expected = VALUES.astype(half).astype(np.float32)
        np.testing.assert_array_equal(np.asarray(narrowed).astype(np.float32), expected)
        np.testing.assert_array_equal(widened, every_half.astype(np.float32))
