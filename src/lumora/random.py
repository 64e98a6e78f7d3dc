"""Random numbers as pure functions of a key."""

from lumora.ops.random import *  # noqa: F403
from lumora.ops.random import __all__ as __all__
