"""Optimisers as pure functions of trees, with the arithmetic of `torch.optim`."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives, trees
from lumora.train.schedules import Schedule
from lumora.train.trees import map_named, map_tree


class Optimizer(Protocol):
    """What `Trainer` needs of an optimiser."""

    def init(self, params: Any) -> Any:
        """The state before the first step."""

    def update(self, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        """The parameters and the state after one step."""


def widened(x: Any) -> lm.Tensor:
    """Half precision is carried in float32."""
    tensor = lm.asarray(x)
    message = f"parameters and gradients must be floats, not {tensor.dtype}"
    primitives.check(lm.isdtype(tensor.dtype, "real floating"), message, DTypeError)
    return tensor if tensor.dtype == lm.float64 else tensor.astype(lm.float32)


def wide_zeros(tree: Any) -> Any:
    return map_tree(lambda x: lm.zeros_like(widened(x)), tree)


def global_norm(tree: Any, /) -> lm.Tensor:
    """The Euclidean norm of all the leaves together."""
    squares = [lm.sum(lm.square(widened(x))) for x in trees.flatten(tree)[0]]
    return lm.sqrt(sum(squares[1:], squares[0])) if squares else lm.zeros(())


def clip_by_global_norm(tree: Any, max_norm: float, /) -> Any:
    """The leaves, scaled down alike until their global norm is `max_norm` at most."""
    _check_range("max_norm", max_norm)
    scale = lm.minimum(max_norm / (global_norm(tree) + 1e-6), 1)
    return map_tree(lambda x: (widened(x) * scale).astype(lm.asarray(x).dtype), tree)


def _check_range(name: str, value: Any, below: float | None = None) -> None:
    """Tensors and schedules have no value to check yet."""
    if isinstance(value, int | float) and not (value >= 0 and (below is None or value < below)):
        end = "" if below is None else f" and below {below}"
        raise lm.LumoraError(f"{name} must be at least 0{end}, not {value}")


def _is_zero(setting: Any) -> bool:
    return isinstance(setting, int | float) and setting == 0


@dataclass(frozen=True)
class _Elementwise:
    """An optimiser that keeps some moments for each element, and treats each on its own."""

    learning_rate: float | lm.Tensor | Schedule
    _: KW_ONLY
    weight_decay: float = 0.0
    decays: Callable[[str, lm.Tensor], bool] | None = None
    max_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay", "max_norm"):
            _check_range(name, getattr(self, name))

    def _moments(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _advance(
        self, x: lm.Tensor, gradient: lm.Tensor, moments: Any, step: Any, rate: Any, decay: Any
    ) -> tuple[lm.Tensor, ...]:
        """The new value of `x`, then those of its moments. `step` counts from 1."""
        raise NotImplementedError

    def init(self, params: Any) -> dict[str, Any]:
        """The state before the first step: a count, and moments nested like `params`."""
        zeros = wide_zeros(params)
        return {"step": lm.zeros((), dtype=lm.int64)} | dict.fromkeys(self._moments(), zeros)

    def update(self, params: Any, gradients: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        """The parameters and the state after one step."""
        names, schedule = self._moments(), self.learning_rate
        is_own = isinstance(state, dict) and set(state) == {"step", *names}
        primitives.check(is_own, "update: the state is not from this optimiser's init")
        taken = lm.asarray(state["step"])
        rate = schedule(taken) if callable(schedule) else schedule
        gradients = map_tree(widened, gradients)
        if self.max_norm is not None:
            gradients = clip_by_global_norm(gradients, self.max_norm)
        results = []

        def advance(name: str, leaf: Any, gradient: lm.Tensor, *moments: Any) -> None:
            leaf, x = lm.asarray(leaf), widened(leaf)
            message = f"update: {name!r} has the shape {x.shape}, its gradient {gradient.shape}"
            primitives.check(x.shape == gradient.shape, message)
            decay = self.weight_decay if self.decays is None or self.decays(name, leaf) else 0
            gradient, step = gradient.astype(x.dtype), (taken + 1).astype(x.dtype)
            x, *new = self._advance(
                x, gradient, moments, step, lm.asarray(rate, dtype=x.dtype), decay
            )
            results.append([x.astype(leaf.dtype), *new])

        map_named(advance, params, gradients, *(state[name] for name in names))
        structure = trees.flatten(params)[1]
        params, *moments = (
            trees.unflatten(structure, [row[i] for row in results]) for i in range(1 + len(names))
        )
        return params, {"step": taken + 1, **dict(zip(names, moments, strict=True))}


@dataclass(frozen=True, kw_only=True)
class SGD(_Elementwise):
    """Gradient descent with momentum. Weight decay is added to the gradient.

    `decays(name, parameter)` picks the parameters that decay, and `max_norm` clips the gradients.
    """

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range("momentum", self.momentum)
        if self.nesterov and _is_zero(self.momentum):
            raise lm.LumoraError("SGD: nesterov needs a momentum above 0")

    def _moments(self) -> tuple[str, ...]:
        return () if _is_zero(self.momentum) else ("velocity",)

    def _advance(
        self, x: lm.Tensor, gradient: lm.Tensor, moments: Any, step: Any, rate: Any, decay: Any
    ) -> tuple[lm.Tensor, ...]:
        gradient = gradient if _is_zero(decay) else gradient + decay * x
        if not moments:
            return (x - rate * gradient,)
        velocity = self.momentum * moments[0] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return x - rate * direction, velocity


@dataclass(frozen=True, kw_only=True)
class AdamW(_Elementwise):
    """Adam with decoupled weight decay, and PyTorch's defaults.

    `decays(name, parameter)` picks the parameters that decay, and `max_norm` clips the gradients.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range("eps", self.eps)
        if len(self.betas) != 2:
            raise lm.LumoraError(f"AdamW: betas must be a pair, not {self.betas}")
        for beta in self.betas:
            _check_range("each of betas", beta, below=1)

    def _moments(self) -> tuple[str, ...]:
        return "mean", "mean_square"

    def _advance(
        self, x: lm.Tensor, gradient: lm.Tensor, moments: Any, step: Any, rate: Any, decay: Any
    ) -> tuple[lm.Tensor, ...]:
        first, second = self.betas
        mean = first * moments[0] + (1 - first) * gradient
        mean_square = second * moments[1] + (1 - second) * gradient * gradient
        spread = lm.sqrt(mean_square) * lm.rsqrt(_total_weight(second, step)) + self.eps
        x = x if _is_zero(decay) else x * (1 - rate * decay)
        return x - rate / _total_weight(first, step) * (mean / spread), mean, mean_square


def _total_weight(beta: Any, step: lm.Tensor) -> lm.Tensor:
    """`1 - beta ** step`, without the cancellation of a beta near 1."""
    if _is_zero(beta):
        return lm.ones_like(step)
    return -lm.expm1(step * (lm.log(beta) if isinstance(beta, lm.Tensor) else math.log(beta)))
