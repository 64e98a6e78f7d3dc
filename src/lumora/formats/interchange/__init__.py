"""Exporting a program for another toolchain, as ONNX or StableHLO."""

import os
from importlib.util import find_spec
from pathlib import Path

from lumora.errors import LumoraError
from lumora.formats.archive.tracing import Exportable, TracedProgram, without_buckets
from lumora.graph.data_sizes import refuse_data_sizes
from lumora.storage.atomic import atomic_write

__all__ = ["FORMATS", "write"]
FORMATS = {".onnx": "onnx", ".mlir": "stablehlo"}  # By file suffix.


def write(program: Exportable, path: str | os.PathLike[str], kind: str) -> None:
    """`kind` is one of the values of `FORMATS`."""
    target = Path(path).expanduser().absolute()
    if kind == "onnx" and not find_spec("onnx"):
        raise LumoraError("writing ONNX needs more packages: pip install onnx")
    traced = TracedProgram(without_buckets(program))  # These formats hold one graph for all sizes.
    interface, ((graph, sample),) = traced.interface(), traced.variants
    if graph.updates:
        raise LumoraError(f"{kind} has no lm.State: take that as an input, and return it")
    refuse_data_sizes(graph, f"a file of {kind}")
    if kind == "onnx":
        from lumora.formats.interchange.onnx_file import write_onnx

        return write_onnx(interface, graph, sample, target)
    from lumora.backends.xla.printer import print_module

    text = print_module(graph, {size: size.high for size in sample}, ())
    with atomic_write(target) as new:
        new.write_text(text, "ascii")
