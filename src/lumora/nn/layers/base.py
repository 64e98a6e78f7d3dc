"""What all layers share."""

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
    """Settings only: parameters and statistics are trees that the caller holds.

    Calling a layer evaluates it. `train` is the same with dropout and the batch's own statistics.
    """

    def parts(self) -> dict[str, "Layer"]:
        """The layers that this one is made of. Their parameters lie under these names."""
        return {}

    def init(self, key: Any) -> Params:
        """New float32 parameters, with PyTorch's names, layouts and distributions."""
        parts = enumerate(self.parts().items())
        return {name: part.init(lm.random.fold_in(key, place)) for place, (name, part) in parts}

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

    def _take(self, params: Params, name: str, is_present: bool = True) -> Any:
        if is_present and not (isinstance(params, dict) and name in params):
            held = list(params) if isinstance(params, dict) else f"a {type(params).__name__}"
            primitives.check(False, f"{type(self).__name__}: needs {name!r}, but was given {held}")
        return params[name] if is_present else None

    def _check_sizes(self, *names: str) -> None:
        """Each of these settings is a positive integer, or a tuple of them."""
        for name in names:
            value = getattr(self, name)
            sizes = value if isinstance(value, tuple | list) else [value]
            if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
                kind = type(self).__name__
                raise ShapeError(f"{kind}: {name} must be a positive integer, not {value!r}")


def uniform(key: Any, shapes: dict[str, tuple[int, ...]], fan_in: int) -> Params:
    """PyTorch's usual start: even within one over the root of the fan-in."""
    bound = fan_in**-0.5
    return {
        name: lm.random.uniform(own_key, shape, minval=-bound, maxval=bound)
        for own_key, (name, shape) in zip(
            lm.random.split(key, len(shapes)), shapes.items(), strict=True
        )
    }


def widened(x: Any) -> lm.Tensor:
    """Half precision is carried in float32."""
    tensor = lm.asarray(x)
    return tensor if tensor.dtype == lm.float64 else tensor.astype(lm.float32)
