"""Print all that a user's program may rely on: names, arguments, flags and routes."""

import inspect
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from lumora.cli.app import app
from lumora.serve import app as web
from lumora.serve.service import Service
from lumora.serve.settings import ServerSettings

PARTS = "backends built distributed formats graph linalg models nn onnx random rl torch train"
_PLAIN = (type(None), bool, int, float, str, tuple)


def parameters(function: Any) -> str:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""

    def bare(x: inspect.Parameter) -> inspect.Parameter:
        default = x.default if x.default is x.empty or type(x.default) in _PLAIN else ...
        return x.replace(annotation=x.empty, default=default)

    listed = [bare(x) for x in signature.parameters.values()]
    return str(inspect.Signature(listed)).replace("Ellipsis", "...")


def names(module: str) -> Iterator[str]:
    for name in sorted((found := import_module(module)).__all__):
        value = getattr(found, name)
        is_ours = getattr(value, "__module__", "").startswith("lumora")
        yield f"{module}.{name}{parameters(value) if is_ours and callable(value) else ''}"
        owners = value.__mro__ if is_ours and isinstance(value, type) else ()
        members = {k for x in owners if x.__module__.startswith("lumora") for k in vars(x)}
        for member in sorted(k for k in members if k == "__call__" or not k.startswith("_")):
            attribute = getattr(value, member)
            yield f"{module}.{name}.{member}{parameters(attribute) * inspect.isroutine(attribute)}"


def commands(command: Any, path: str) -> Iterator[str]:
    yield from (f"{path} {' '.join(x.opts)}" for x in command.params)
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield f"{path} {name}"
        yield from commands(inner, f"{path} {name}")


def routes() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        service = Service(ServerSettings(Path(folder)))
        paths = web.routed(service).openapi()["paths"]
        service.database.close()
    return sorted(f"{method.upper()} {path}" for path in paths for method in paths[path])


def listing() -> str:
    modules = ["lumora", *(f"lumora.{part}" for part in PARTS.split())]
    lines = [line for module in modules for line in names(module)]
    return "\n".join([*lines, *commands(typer.main.get_command(app), "lumora"), *routes()]) + "\n"


if __name__ == "__main__":
    print(listing(), end="")
