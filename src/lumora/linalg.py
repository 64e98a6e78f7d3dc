"""The array API's linear algebra extension."""

from lumora.ops.linalg import *  # noqa: F403
from lumora.ops.linalg import __all__ as __all__
