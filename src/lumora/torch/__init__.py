"""Imports PyTorch models: `torch.compile(model, backend="lumora")`, and `lumora.export`.

`dynamo.py` is where `torch.compile` enters, and `exporting.py` where an export does. Both reduce a
model to ATen operations, which `aten/` translates to Lumora's functions.
"""

from importlib import import_module
from typing import Any

from lumora.torch.dynamo import backend, reports

__all__ = ["backend", "reports", "to_exportable", "to_function"]
_ON_FIRST_USE = {"to_exportable": "exporting", "to_function": "functions"}


def __getattr__(name: str) -> Any:
    """Imports the export code on first use, so that `torch.compile` starts sooner."""
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'lumora.torch' has no attribute {name!r}")
    return getattr(import_module(f"lumora.torch.{_ON_FIRST_USE[name]}"), name)
