"""`lm.export` and `lm.load`: writing whatever Lumora can run to a file, and reading it back.

The packages for PyTorch, ONNX and library models are built on this one, and need optional
dependencies. So they are listed here by name, and imported only when one of their objects is met.
"""

import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lumora.errors import LumoraError
from lumora.formats import interchange
from lumora.formats.archive import Archive, Exportable, LoadedFunction, save
from lumora.runtime.compiled import CompiledFunction

# For each type of foreign model, the function that makes it an `Exportable`.
_IMPORTERS = {
    "lumora.onnx:Model": "lumora.onnx:to_exportable",
    "torch.nn:Module": "lumora.torch:to_exportable",
    "torch.export:ExportedProgram": "lumora.torch:to_exportable",
}
_LIBRARY_MODEL, _LOAD_LIBRARY_MODEL = "lumora.models.kinds:LibraryModel", "lumora.models:load"


def export(
    compiled: Any, path: str | os.PathLike[str], *args: Any, batch: str | None = None, **kwargs: Any
) -> None:
    """Write a compiled function, a library model, an ONNX model or a PyTorch program to a file.

    The other arguments are an example of a call. `batch` names the `Dim` along which rows are
    independent, so that a service may join several callers' rows in one call. An ONNX or PyTorch
    model also takes `dims`, the maximum of each of its dynamic sizes. PyTorch's sizes that depend
    on those need no entry.

    A path that ends in `.onnx` gets ONNX, and one that ends in `.mlir` gets StableHLO.
    """
    other_format = interchange.FORMATS.get(Path(path).suffix.lower())
    if not _is_instance(compiled, _LIBRARY_MODEL):
        program = _exportable(compiled, args, kwargs, batch)
    elif args or kwargs or batch:
        raise LumoraError("a library model needs no example and no batch: leave them out")
    elif other_format:
        program = compiled.main_graph()
    else:
        compiled.save(path)
        return
    if other_format:
        interchange.write(program, path, other_format)
    else:
        save(path, {"main": program})


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> Any:
    """Verify a `.lumora` file, and return its function or model, to be compiled for `device`."""
    archive = Archive(path)
    if archive.kind == "function":
        return archive.function(device=device, threads=threads, search=search)
    return resolve_name(_LOAD_LIBRARY_MODEL)(archive, device=device, threads=threads, search=search)


def _exportable(source: Any, args: Any, kwargs: dict[str, Any], batch: str | None) -> Any:
    if isinstance(source, CompiledFunction):
        return Exportable(source, args, batch, kwargs=kwargs)
    for type_name, importer in _IMPORTERS.items():
        if _is_instance(source, type_name):
            dims = kwargs.pop("dims", None)
            return resolve_name(importer)(source, dims, batch, (args, kwargs))
    if isinstance(source, LoadedFunction):
        raise LumoraError("this function was loaded from a file: copy that file")
    raise LumoraError(f"cannot export a {type(source).__name__}: pass it to lm.compile first")


def _is_instance(x: Any, type_name: str) -> bool:
    """`isinstance` for `module:Class`. A module that was never imported has no instances."""
    return type_name.partition(":")[0] in sys.modules and isinstance(x, resolve_name(type_name))
