"""Lumora: a search-based compiler for tensor programs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumora import linalg, ops, random
from lumora.compiler.stored_nodes import stored_nodes
from lumora.errors import LumoraError
from lumora.graph.tensor import State, Tensor
from lumora.graph.tracing import scan
from lumora.ops import *  # noqa: F403
from lumora.ops import network as _network
from lumora.ops.batching import vmap
from lumora.ops.network import *  # noqa: F403
from lumora.runtime.compiled import compile
from lumora.runtime.devices import devices, limits
from lumora.runtime.memory import device_memory
from lumora.runtime.program import capabilities
from lumora.runtime.signature import Dim

__all__ = ["Dim", "LumoraError", "State", "Tensor", "compile", "devices", "limits", "scan"]
__all__ += ["capabilities", "device_memory", "linalg", "random", "stored_nodes", "vmap"]
if not TYPE_CHECKING:
    __all__ += ops.__all__ + _network.__all__
_LAZY_PACKAGES = {"built", "distributed", "graph", "models", "nn", "onnx", "rl", "torch", "train"}


def __getattr__(name: str) -> Any:
    """Import the rest on first use: it would slow start-up, and some needs optional packages."""
    if name in ("export", "load"):
        return getattr(import_module("lumora.formats.exporting"), name)
    if name not in _LAZY_PACKAGES:
        raise AttributeError(f"module 'lumora' has no attribute {name!r}")
    return import_module(f"lumora.{name}")
