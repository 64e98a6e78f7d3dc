"""Opens a function in a `.lumora` file, for the commands that also take other kinds of model."""

from pathlib import Path
from typing import Any

from typer import BadParameter


def is_exported(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".lumora"


def load_function(name: str | Path, **compiling: Any) -> Any:
    """Return the function in a `.lumora` file, or None if `name` is anything else."""
    if not is_exported(name):
        return None
    from lumora.formats import Archive

    archive = Archive(name)
    return archive.function(**compiling) if archive.kind == "function" else None


class _TunableFunction:
    """Gives a function the `tune`, `reports` and `timelines` methods of a language model."""

    def __init__(self, function: Any) -> None:
        self._compiled, self.tune = function.compiled, function.tune
        self._samples = {}  # Arguments for each of its graphs, by a name such as `batch=16`.
        for arguments in function.samples():
            sizes: dict[Any, int] = {}
            for port, value in zip(function.inputs.values(), arguments, strict=True):
                if port.size:  # This input is itself the value of a dimension.
                    sizes[port.size] = value
                else:
                    sizes.update(zip(port.shape, value.shape, strict=True))
            name = ",".join(f"{dim}={sizes[dim]}" for dim in function.dims)
            self._samples[name or "main"] = arguments

    def reports(self) -> dict[str, Any]:
        return {name: self._compiled.report(*sample) for name, sample in self._samples.items()}

    def timelines(self) -> dict[str, Any]:
        return {name: self._compiled.timeline(*sample) for name, sample in self._samples.items()}


def load_tunable(name: str, quantize: str | None, context: int | None, **compiling: Any) -> Any:
    """Load a language model or an exported function, for `explain` and `tune`."""
    if (function := load_function(name, **compiling)) is None:
        from lumora import models

        return models.load_language_model(name, quantize=quantize, context=context, **compiling)
    if quantize or context:
        raise BadParameter("--quantize and --context are for language models.")
    return _TunableFunction(function)
