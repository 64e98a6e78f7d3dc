"""Opens a built folder where Lumora is installed, with Lumora's errors and nested arguments."""

import os
from typing import Any

from lumora.built import standalone
from lumora.errors import BoundsError, DTypeError, LumoraError, ShapeError
from lumora.formats.archive import nesting


class Model(standalone.Model):
    """Call it as the function that was exported, or `run` a program on arrays by name."""

    _error, _shape_error = LumoraError, ShapeError
    _type_error, _index_error = DTypeError, BoundsError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        main, inputs = self._program("main"), dict[str, Any]()
        names = list(main["parameters"])
        if len(args) > len(names) or any(name not in names[len(args) :] for name in kwargs):
            raise LumoraError(f"the function takes {names}, and each only once")
        for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
            nesting.flatten_into(main["parameters"][name], value, name, inputs)
        return nesting.unflatten(main["results"], self.run(inputs))


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Open a folder from `lumora build`. Unlike `lm.load`, this runs code from it."""
    return Model(folder, threads)
