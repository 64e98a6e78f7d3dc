"""`export` and `load`: whatever Lumora can run, to a `.lumora` file and back."""

import os
import sys
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.formats import interchange
from lumora.formats.archive import Archive, Exportable, Function, save
from lumora.runtime.compiled import CompiledFunction


def export(
    compiled: Any, path: str | os.PathLike[str], *args: Any, batch: str | None = None, **kwargs: Any
) -> None:
    """Write a compiled function, a library model, an ONNX model or a PyTorch program to a file.

    The other arguments are an example of a call. `batch` names the `Dim` along which rows are
    independent, so that a service may join several callers' rows in one call. An ONNX or PyTorch
    model also takes `dims`, the most that each of its open sizes can be.

    A path that ends in `.onnx` gets ONNX, and one in `.mlir` StableHLO.
    """
    kind = interchange.FORMATS.get(Path(path).suffix.lower())
    if not _is_instance(compiled, "lumora.models.kinds", "Loaded"):
        program = _program(compiled, args, kwargs, batch)
        return interchange.write(program, path, kind) if kind else save(path, {"main": program})
    from lumora.models.exported import export_model, main_program

    if args or kwargs or batch:
        raise LumoraError("a library model needs no example and no batch: leave them out")
    if kind:
        return interchange.write(main_program(compiled), path, kind)
    return export_model(compiled, path)


def _program(source: Any, args: Any, kwargs: dict[str, Any], batch: str | None) -> Exportable:
    if isinstance(source, CompiledFunction):
        return Exportable(source, args, batch, kwargs=kwargs)
    if _is_instance(source, "lumora.onnx", "Model"):
        from lumora.onnx.exporting import onnx_program

        return onnx_program(source, kwargs.pop("dims", None), batch, (args, kwargs))
    is_module = _is_instance(source, "torch.nn", "Module")
    if is_module or _is_instance(source, "torch.export", "ExportedProgram"):
        from lumora.torch.exporting import torch_program

        return torch_program(source, kwargs.pop("dims", None), batch, (args, kwargs))
    if isinstance(source, Function):
        raise LumoraError("this function was loaded from a file: copy that file")
    raise LumoraError(f"cannot export a {type(source).__name__}: pass it to lm.compile first")


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> Any:
    """Verify a `.lumora` file, and give its function or its model. It is compiled anew."""
    archive = Archive(path)
    if archive.kind == "function":
        return archive.function(device=device, threads=threads, search=search)
    from lumora.models.exported import load_model

    return load_model(archive, device=device, threads=threads, search=search)


def _is_instance(x: Any, module: str, name: str) -> bool:
    """Without importing the module: there is no instance unless something else has."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name))
