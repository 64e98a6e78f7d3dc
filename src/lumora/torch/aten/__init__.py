"""The table of ATen operations. Each module adds its own as it is imported."""

from lumora.torch.aten import (  # noqa: F401
    arithmetic,
    attention,
    elementwise,
    gradients,
    indexing,
    linalg,
    network,
    ordering,
    reductions,
    sources,
    views,
)
from lumora.torch.aten.table import DRAW, TABLE, Site, arguments, is_random, name_of

__all__ = ["DRAW", "TABLE", "Site", "arguments", "is_random", "name_of"]
