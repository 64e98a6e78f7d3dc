"""The `Environment` protocol, its action spaces, and checks of a user's environment."""

import numbers
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph.primitives import check


def check_count(name: str, value: object) -> None:
    is_count = isinstance(value, numbers.Integral) and int(value) > 0
    check(is_count, f"{name} must be a positive integer, not {value!r}")


@dataclass(frozen=True)
class Discrete:
    """An action is one integer, from 0 up to `count`."""

    count: int

    shape = ()

    def __post_init__(self) -> None:
        check_count("Discrete: count", self.count)


@dataclass(frozen=True)
class Box:
    """An action is an array of floats. A bound is a number, or broadcasts to `shape`."""

    low: Any
    high: Any
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        check(isinstance(self.shape, tuple), f"Box: the shape must be a tuple, not {self.shape!r}")
        for size in self.shape:
            check_count("Box: a size", size)
        bounds = f"Box: the bounds {self.low} and {self.high}"
        try:
            low, high = (np.broadcast_to(bound, self.shape) for bound in (self.low, self.high))
        except ValueError:
            check(False, f"{bounds} do not broadcast to {self.shape}")
        check(bool(np.all(low <= high)), f"{bounds} leave no action")


class Environment(Protocol):
    """Tensor functions for one instance. Its state is any tree of tensors of fixed shapes."""

    @property
    def actions(self) -> Discrete | Box: ...

    @property
    def max_steps(self) -> int | None:
        """The length at which an episode is truncated, if there is one."""

    def reset(self, key: lm.Tensor, /) -> Any:
        """The state in which an episode starts."""

    def step(self, state: Any, action: lm.Tensor, key: lm.Tensor, /) -> tuple[Any, Any, Any]:
        """The next state, the reward, and whether the episode has terminated."""

    def observe(self, state: Any, /) -> Any:
        """What a policy sees of the state."""


def check_environment(name: str, environment: Environment) -> None:
    is_class = isinstance(environment, type)
    check(not is_class, f"{name}: needs an environment, not its class: call it", DTypeError)
    for member in ("actions", "max_steps", "reset", "step", "observe"):
        message = f"{name}: the environment, a {type(environment).__name__}, has no `{member}`"
        check(hasattr(environment, member), message, DTypeError)
    message = f"{name}: the actions must be rl.Discrete or rl.Box, not {environment.actions!r}"
    check(isinstance(environment.actions, Discrete | Box), message, DTypeError)
    if environment.max_steps is not None:
        check_count(f"{name}: max_steps", environment.max_steps)
