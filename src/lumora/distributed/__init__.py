"""One program on many ranks: a mesh is a device, and splitting is a transformation of the graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumora.distributed.marks import split, stage

if TYPE_CHECKING:
    from lumora.distributed.mesh import Mesh
    from lumora.distributed.trainer import Trainer

__all__ = ["Mesh", "Trainer", "split", "stage"]


def __getattr__(name: str) -> Any:
    # A model that only marks its splits needs neither of these.
    if name not in ("Mesh", "Trainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.lower()}"), name)
