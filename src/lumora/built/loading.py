"""Opens a built folder where Lumora is installed, with Lumora's errors and nested arguments."""

import os
from typing import Any

from lumora.built import standalone
from lumora.errors import BoundsError, DTypeError, LumoraError, ShapeError
from lumora.formats.archive import nesting


class Model(standalone.Model, errors=(LumoraError, ShapeError, DTypeError, BoundsError)):
    """Call it as the function that was exported, or `run` a program on arrays by name."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (main := self.programs.get("main")) is None:
            raise LumoraError(f"there is no program 'main': the folder has {[*self.programs]}")
        inputs = nesting.bind(main["parameters"], args, kwargs)
        return nesting.unflatten(main["results"], self.run(inputs))


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Open a folder from `lumora build`. Unlike `lm.load`, this runs code from it."""
    return Model(folder, threads)
