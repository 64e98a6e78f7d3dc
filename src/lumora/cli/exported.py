"""A `.lumora` file that holds a function, for the commands that also take other models."""

from pathlib import Path
from typing import Any

from typer import BadParameter


def is_exported(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".lumora"


def exported_function(name: str | Path, **settings: Any) -> Any:
    """None unless `name` is a `.lumora` file of a function."""
    if not is_exported(name):
        return None
    from lumora.formats import Archive

    archive = Archive(name)
    return archive.function(**settings) if archive.kind == "function" else None


def _graphs(function: Any) -> dict[str, list[Any]]:
    """Arguments for each of a function's graphs, by a name such as `batch=16`."""
    found = {}
    for arguments in function.samples():
        sizes: dict[Any, int] = {}
        for port, x in zip(function.inputs.values(), arguments, strict=True):
            sizes |= {port.size: x} if port.size else dict(zip(port.shape, x.shape, strict=True))
        found[",".join(f"{name}={sizes[name]}" for name in function.dims) or "main"] = arguments
    return found


class Explained:
    """A function with the methods by which `explain` and `tune` know a language model."""

    def __init__(self, function: Any) -> None:
        self._compiled, self._graphs = function.compiled, _graphs(function)
        self.tune = function.tune

    def reports(self) -> dict[str, Any]:
        return {name: self._compiled.report(*x) for name, x in self._graphs.items()}

    def timelines(self) -> dict[str, Any]:
        return {name: self._compiled.timeline(*x) for name, x in self._graphs.items()}


def explained(name: str, *, quantize: Any, context: int | None, **settings: Any) -> Any:
    """A language model, or a file's function."""
    if (function := exported_function(name, **settings)) is None:
        from lumora import models

        return models.load_language_model(name, quantize=quantize, context=context, **settings)
    if quantize or context:
        raise BadParameter("--quantize and --context are for language models.")
    return Explained(function)
