"""Random numbers as pure functions of a key, as in JAX."""

from typing import TYPE_CHECKING

from lumora.random.distributions import bernoulli as bernoulli
from lumora.random.distributions import categorical as categorical
from lumora.random.distributions import normal as normal
from lumora.random.distributions import permutation as permutation
from lumora.random.distributions import randint as randint
from lumora.random.distributions import uniform as uniform
from lumora.random.threefry import bits as bits
from lumora.random.threefry import fold_in as fold_in
from lumora.random.threefry import key as key
from lumora.random.threefry import split as split

if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and go by the imports.
    __all__ = [name for name, x in globals().items() if callable(x)]
