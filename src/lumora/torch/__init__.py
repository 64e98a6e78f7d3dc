"""Imports PyTorch models: `torch.compile(model, backend="lumora")`, and `lumora.export`.

`dynamo.py` is where `torch.compile` enters, and `exporting.py` where an export does. Both reduce a
model to ATen operations, which `aten/` translates to Lumora's functions.
"""

from importlib import import_module
from typing import Any

from lumora.torch.dynamo import backend, reports

__all__ = ["backend", "reports", "to_exportable"]


def __getattr__(name: str) -> Any:
    """`to_exportable` is imported on first use, since `torch.compile` does not need it."""
    if name != "to_exportable":
        raise AttributeError(f"module 'lumora.torch' has no attribute {name!r}")
    return import_module("lumora.torch.exporting").to_exportable
