"""A built folder in a process that has Lumora: its errors, and calls that nest as exported."""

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
        fields, inputs = self._program("main"), dict[str, Any]()
        parameters = fields["parameters"]
        if len(args) > len(parameters) or not kwargs.keys() <= {*[*parameters][len(args) :]}:
            raise LumoraError(f"the function takes {[*parameters]}, and each only once")
        for name, value in {**dict(zip(parameters, args, strict=False)), **kwargs}.items():
            nesting.take_apart(parameters[name], value, name, inputs)
        return nesting.put_together(fields["results"], self.run(inputs))


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Open a folder from `lumora build`. Unlike `lm.load`, this runs code from it."""
    return Model(folder, threads)
