"""Layers and plain functions, one after another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lumora.errors import DTypeError
from lumora.nn.layers.base import Layer, Params
from lumora.nn.layers.dropout import subkey

Step = Layer | Callable[[Any], Any]


@dataclass(frozen=True, init=False)
class Sequential(Layer):
    """Steps are named `"0"`, `"1"` and so on, as in PyTorch, unless they are given as keywords."""

    steps: tuple[tuple[str, Step], ...]

    def __init__(self, *steps: Step, **named: Step) -> None:
        by_name = {str(index): step for index, step in enumerate(steps)} | named
        for name, step in by_name.items():
            if isinstance(step, type) or not callable(step):
                raise DTypeError(f"Sequential: step {name} is {step!r}, not a layer or a function")
        object.__setattr__(self, "steps", tuple(by_name.items()))

    def parts(self) -> dict[str, Layer]:
        return {name: step for name, step in self.steps if isinstance(step, Layer)}

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> Any:
        for name, step in self.steps:
            if isinstance(step, Layer):
                x = step(params.get(name, {}), x, statistics=(statistics or {}).get(name))
            else:
                x = step(x)
        return x

    def train(
        self, params: Params, x: Any, *, key: Any = None, statistics: Any = None
    ) -> tuple[Any, Any]:
        updated = dict(statistics or {})
        for index, (name, step) in enumerate(self.steps):
            if isinstance(step, Layer):
                options = {"key": subkey(key, index), "statistics": updated.get(name)}
                x, updated[name] = step.train(params.get(name, {}), x, **options)
            else:
                x = step(x)
        return x, None if statistics is None else {name: updated[name] for name in statistics}


class Residual(Sequential):
    """A `Sequential` whose input is added to its result."""

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> Any:
        return x + super().__call__(params, x, statistics=statistics)

    def train(
        self, params: Params, x: Any, *, key: Any = None, statistics: Any = None
    ) -> tuple[Any, Any]:
        y, statistics = super().train(params, x, key=key, statistics=statistics)
        return x + y, statistics
