"""A program in another toolchain's format: ONNX, or StableHLO."""

import os
from importlib.util import find_spec
from pathlib import Path

from lumora.errors import LumoraError
from lumora.formats.archive import Exportable
from lumora.formats.interchange.tracing import single_graph
from lumora.storage import atomic_write

__all__ = ["FORMATS", "write"]
FORMATS = {".onnx": "onnx", ".mlir": "stablehlo"}


def write(program: Exportable, path: str | os.PathLike[str], kind: str) -> None:
    target = Path(path).expanduser().absolute()
    if kind == "onnx" and not find_spec("onnx"):
        raise LumoraError("writing ONNX needs more packages: pip install 'lumora[onnx]'")
    traced = single_graph(program)
    if traced.graph.updates:
        raise LumoraError(f"{kind} has no lm.State: take that as an input, and return it")
    if kind == "onnx":
        from lumora.formats.interchange.onnx_file import write_onnx

        return write_onnx(traced, target)
    from lumora.backends.xla.printer import print_module

    text = print_module(traced.graph, {size: size.high for size in traced.sizes}, ())
    with atomic_write(target) as new:
        new.write_text(text, "ascii")
