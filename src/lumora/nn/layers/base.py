"""The base class of layers, and helpers that check their settings and parameters."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph import primitives

Params = dict[str, Any]


@dataclass(frozen=True)
class Layer(ABC):
    """A layer holds only settings. The caller holds its parameters and statistics, as trees.

    Calling a layer evaluates it. `train` is the same with dropout and the batch's own statistics.
    """

    def parts(self) -> dict[str, "Layer"]:
        """The layers that this one is made of. Their parameters are nested under these names."""
        return {}

    def init(self, key: Any) -> Params:
        """New float32 parameters, with PyTorch's names, layouts and distributions."""
        parts = enumerate(self.parts().items())
        return {name: part.init(lm.random.fold_in(key, index)) for index, (name, part) in parts}

    def init_statistics(self) -> Params:
        """The running statistics before any batch. Most layers have none."""
        found = {name: part.init_statistics() for name, part in self.parts().items()}
        return {name: statistics for name, statistics in found.items() if statistics}

    @abstractmethod
    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> Any: ...

    def train(
        self, params: Params, x: Any, *, key: Any = None, statistics: Any = None
    ) -> tuple[Any, Any]:
        """The result while training, and the new statistics."""
        return self(params, x, statistics=statistics), statistics


def get_param(layer: Layer, params: Params, name: str, is_present: bool = True) -> Any:
    """`params[name]`, with an error that names the layer. None if the layer has no such part."""
    if not is_present:
        return None
    if not isinstance(params, dict) or name not in params:
        given = list(params) if isinstance(params, dict) else f"a {type(params).__name__}"
        primitives.check(False, f"{type(layer).__name__}: needs {name!r}, but was given {given}")
    return params[name]


def check_sizes(layer: Layer, *names: str) -> None:
    """Checks that each of these settings is a positive integer, or a tuple of them."""
    for name in names:
        value = getattr(layer, name)
        sizes = value if isinstance(value, tuple | list) else [value]
        if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
            kind = type(layer).__name__
            raise ShapeError(f"{kind}: {name} must be a positive integer, not {value!r}")


def init_uniform(key: Any, shapes: dict[str, tuple[int, ...]], fan_in: int) -> Params:
    """PyTorch's default initialisation: uniform within `1 / sqrt(fan_in)` of zero."""
    bound, keys = fan_in**-0.5, lm.random.split(key, len(shapes))
    return {
        name: lm.random.uniform(own_key, shape, minval=-bound, maxval=bound)
        for own_key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def upcast(x: Any) -> lm.Tensor:
    """`x` in float32, unless it is float64."""
    tensor = lm.asarray(x)
    return tensor if tensor.dtype == lm.float64 else tensor.astype(lm.float32)
