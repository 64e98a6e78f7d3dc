"""Optimisers as pure functions of trees, with the arithmetic of `torch.optim`."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import SourceLine, primitives, trees
from lumora.train.schedules import Schedule
from lumora.train.trees import map_named, map_tree


class Optimizer(Protocol):
    """What `Trainer` needs of an optimiser."""

    def init(self, params: Any) -> Any:
        """The state before the first step."""

    def update(self, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        """The parameters and the state after one step."""


def widen(x: Any) -> lm.Tensor:
    """A float tensor in at least float32, in which optimisers do their arithmetic."""
    tensor = lm.asarray(x)
    message = f"parameters and gradients must be floats, not {tensor.dtype}"
    primitives.check(lm.isdtype(tensor.dtype, "real floating"), message, DTypeError)
    return tensor if tensor.dtype == lm.float64 else tensor.astype(lm.float32)


def zero_accumulators(tree: Any) -> Any:
    """Zeros like each leaf, in at least float32."""
    return map_tree(lambda x: lm.zeros_like(widen(x)), tree)


def global_norm(tree: Any, /) -> lm.Tensor:
    """The Euclidean norm of all the leaves together."""
    squares = [lm.sum(lm.square(widen(x))) for x in trees.flatten(tree)[0]]
    return lm.sqrt(sum(squares[1:], squares[0])) if squares else lm.zeros(())


def clip_by_global_norm(tree: Any, max_norm: float, /) -> Any:
    """The leaves, all scaled by one factor so that their global norm is at most `max_norm`."""
    _check_range("max_norm", max_norm)
    scale = lm.minimum(max_norm / (global_norm(tree) + 1e-6), 1)  # PyTorch adds the same.
    return map_tree(lambda x: (widen(x) * scale).astype(lm.asarray(x).dtype), tree)


def _check_range(name: str, value: Any, below: float | None = None) -> None:
    """Only plain numbers are checked: tensors and schedules have no value yet."""
    if isinstance(value, int | float) and not (value >= 0 and (below is None or value < below)):
        end = "" if below is None else f" and below {below}"
        raise lm.LumoraError(f"{name} must be at least 0{end}, not {value}")


def _is_zero(setting: Any) -> bool:
    return isinstance(setting, int | float) and setting == 0


class _Update(NamedTuple):
    """The scalars of one parameter's update. `number` counts from 1."""

    number: lm.Tensor
    rate: lm.Tensor
    weight_decay: float


@dataclass(frozen=True)
class _MomentOptimizer:
    """An optimiser that keeps moments shaped like the parameters, and updates elementwise."""

    learning_rate: float | lm.Tensor | Schedule
    _: KW_ONLY
    weight_decay: float = 0.0
    decays: Callable[[str, lm.Tensor], bool] | None = None
    max_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay", "max_norm"):
            _check_range(name, getattr(self, name))

    def _moment_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _update_leaf(self, x: lm.Tensor, g: lm.Tensor, moments: Any, step: _Update) -> list[Any]:
        """The new value of the parameter `x`, whose gradient is `g`, then of its moments."""
        raise NotImplementedError

    def init(self, params: Any) -> dict[str, Any]:
        """The state before the first step: a count, and moments nested like `params`."""
        zeros = zero_accumulators(params)
        return {"step": lm.zeros((), dtype=lm.int64)} | dict.fromkeys(self._moment_names(), zeros)

    def update(self, params: Any, gradients: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        """The parameters and the state after one step."""
        with SourceLine(role=f"{type(self).__name__} update"):
            return self._update(params, gradients, state)

    def _update(self, params: Any, gradients: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        names, schedule = self._moment_names(), self.learning_rate
        is_own_state = isinstance(state, dict) and set(state) == {"step", *names}
        primitives.check(is_own_state, "update: the state is not from this optimiser's init")
        steps_taken = lm.asarray(state["step"])
        rate = schedule(steps_taken) if callable(schedule) else schedule
        gradients = map_tree(widen, gradients)
        if self.max_norm is not None:
            gradients = clip_by_global_norm(gradients, self.max_norm)
        results = []

        def update_leaf(name: str, leaf: Any, g: lm.Tensor, *moments: Any) -> None:
            leaf, x = lm.asarray(leaf), widen(leaf)
            message = f"update: {name!r} has the shape {x.shape}, its gradient {g.shape}"
            primitives.check(x.shape == g.shape, message)
            decay = self.weight_decay if self.decays is None or self.decays(name, leaf) else 0
            number = (steps_taken + 1).astype(x.dtype)
            step = _Update(number, lm.asarray(rate, dtype=x.dtype), decay)
            new_x, *new_moments = self._update_leaf(x, g.astype(x.dtype), moments, step)
            results.append([new_x.astype(leaf.dtype), *new_moments])

        map_named(update_leaf, params, gradients, *(state[name] for name in names))
        structure = trees.flatten(params)[1]
        columns = ([row[i] for row in results] for i in range(1 + len(names)))
        params, *moments = (trees.unflatten(structure, column) for column in columns)
        return params, {"step": steps_taken + 1, **dict(zip(names, moments, strict=True))}


@dataclass(frozen=True, kw_only=True)
class SGD(_MomentOptimizer):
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

    def _moment_names(self) -> tuple[str, ...]:
        return () if _is_zero(self.momentum) else ("velocity",)

    def _update_leaf(self, x: lm.Tensor, g: lm.Tensor, moments: Any, step: _Update) -> list[Any]:
        g = g if _is_zero(step.weight_decay) else g + step.weight_decay * x
        if not moments:
            return [x - step.rate * g]
        velocity = self.momentum * moments[0] + g
        direction = g + self.momentum * velocity if self.nesterov else velocity
        return [x - step.rate * direction, velocity]


@dataclass(frozen=True, kw_only=True)
class AdamW(_MomentOptimizer):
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

    def _moment_names(self) -> tuple[str, ...]:
        return "mean", "mean_square"

    def _update_leaf(self, x: lm.Tensor, g: lm.Tensor, moments: Any, step: _Update) -> list[Any]:
        beta1, beta2 = self.betas
        mean = beta1 * moments[0] + (1 - beta1) * g
        mean_square = beta2 * moments[1] + (1 - beta2) * g * g
        rms = lm.sqrt(mean_square) * lm.rsqrt(_bias_correction(beta2, step.number))
        step_size = step.rate / _bias_correction(beta1, step.number)
        x = x if _is_zero(step.weight_decay) else x * (1 - step.rate * step.weight_decay)
        return [x - step_size * (mean / (rms + self.eps)), mean, mean_square]


def _bias_correction(beta: Any, step: lm.Tensor) -> lm.Tensor:
    """`1 - beta ** step`, without the cancellation of a beta near 1."""
    if _is_zero(beta):
        return lm.ones_like(step)
    return -lm.expm1(step * (lm.log(beta) if isinstance(beta, lm.Tensor) else math.log(beta)))
