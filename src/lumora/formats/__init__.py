"""The files that Lumora reads and writes: `.lumora`, safetensors, ONNX, StableHLO and reports."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumora.formats.named_sizes import (
    DEFAULT_MAX_BATCH,
    NamedSizes,
    batch_name,
    checked_dims,
    parse_input_axis,
)
from lumora.formats.safetensors_file import StoredTensor, read_safetensors, write_safetensors
from lumora.formats.seeds import call_seed, seed_name
from lumora.formats.source_lines import SourceLines
from lumora.runtime.reports.report import html_page
from lumora.runtime.reports.trace import chrome_trace, idle_share

if TYPE_CHECKING:
    from lumora.formats.archive import Archive, Exportable, LoadedFunction, Port, save

__all__ = ["DEFAULT_MAX_BATCH", "Archive", "Exportable", "LoadedFunction", "Port", "save"]
__all__ += ["NamedSizes", "SourceLines", "batch_name", "checked_dims", "parse_input_axis"]
__all__ += ["StoredTensor", "read_safetensors", "write_safetensors"]
__all__ += ["call_seed", "seed_name"]
__all__ += ["chrome_trace", "html_page", "idle_share"]


def __getattr__(name: str) -> Any:
    """The code for `.lumora` files is imported on first use: loading a checkpoint needs none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("lumora.formats.archive"), name)
