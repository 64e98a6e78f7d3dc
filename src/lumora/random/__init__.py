"""Random numbers as pure functions of a key, as in JAX."""

from lumora.random.distributions import (
    bernoulli,
    categorical,
    normal,
    permutation,
    randint,
    uniform,
)
from lumora.random.threefry import bits, fold_in, key, split

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]
