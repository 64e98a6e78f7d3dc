"""The table of ATen operations. Each module adds its own as it is imported."""

from lumora.torch._aten import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    linalg,
    network,
    ordering,
    reductions,
    sources,
    views,
)
from lumora.torch._aten.table import TABLE, Site, name_of

__all__ = ["TABLE", "Site", "name_of"]
