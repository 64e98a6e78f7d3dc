"""Normalising layers."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import lumora as lm
from lumora.graph import primitives
from lumora.nn.layers.base import Layer, Params, widened
from lumora.train import stop_gradient


def _affine(shape: Any, weight: bool, bias: bool) -> Params:
    if not weight:
        return {}
    return {"weight": lm.ones(shape)} | ({"bias": lm.zeros(shape)} if bias else {})


@dataclass(frozen=True)
class _TrailingNorm(Layer):
    normalized_shape: int | tuple[int, ...]
    _: KW_ONLY
    affine: bool = True

    def __post_init__(self) -> None:
        self._check_sizes("normalized_shape")

    def _axes(self, x: Any) -> tuple[int, ...]:
        given, shape = self.normalized_shape, lm.asarray(x).shape
        wanted = tuple(given) if isinstance(given, tuple | list) else (given,)
        message = f"{type(self).__name__}: needs a shape that ends in {wanted}, not {shape}"
        primitives.check(shape[-len(wanted) :] == wanted, message)
        return tuple(range(-len(wanted), 0))


@dataclass(frozen=True, kw_only=True)
class LayerNorm(_TrailingNorm):
    """Zero mean and unit variance over the last axes."""

    eps: float = 1e-5
    bias: bool = True

    def init(self, key: Any) -> Params:
        return _affine(self.normalized_shape, self.affine, self.bias)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        weight = self._take(params, "weight", self.affine)
        bias = self._take(params, "bias", self.affine and self.bias)
        return lm.layer_norm(x, weight, bias, axis=self._axes(x), eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class RMSNorm(_TrailingNorm):
    """A mean square of one over the last axes."""

    eps: float = 1e-6

    def init(self, key: Any) -> Params:
        return _affine(self.normalized_shape, self.affine, bias=False)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        weight = self._take(params, "weight", self.affine)
        return lm.rms_norm(x, weight, axis=self._axes(x), eps=self.eps)


@dataclass(frozen=True)
class GroupNorm(Layer):
    """Zero mean and unit variance over each group of channels of `[batch, channels, *space]`."""

    num_groups: int
    num_channels: int
    _: KW_ONLY
    eps: float = 1e-5
    affine: bool = True

    def __post_init__(self) -> None:
        self._check_sizes("num_groups", "num_channels")
        message = f"GroupNorm: cannot split {self.num_channels} into {self.num_groups} groups"
        primitives.check(self.num_channels % self.num_groups == 0, message)

    def init(self, key: Any) -> Params:
        return _affine(self.num_channels, self.affine, bias=True)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        affine = (self._take(params, name, self.affine) for name in ("weight", "bias"))
        return lm.group_norm(x, self.num_groups, *affine, eps=self.eps)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Standardises each channel of `[batch, channels, *space]`, for any number of spatial axes.

    `train` uses the batch's statistics, and moves the running ones toward them by `momentum`.
    With None they are the plain mean over all batches.
    """

    num_features: int
    _: KW_ONLY
    eps: float = 1e-5
    momentum: float | None = 0.1
    affine: bool = True

    def __post_init__(self) -> None:
        self._check_sizes("num_features")

    def init(self, key: Any) -> Params:
        return _affine(self.num_features, self.affine, bias=True)

    def init_statistics(self) -> Params:
        return {
            "running_mean": lm.zeros(self.num_features),
            "running_var": lm.ones(self.num_features),
            "num_batches_tracked": lm.zeros((), dtype=lm.int64),
        }

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        message = "BatchNorm: pass statistics=, from init_statistics() or from training"
        primitives.check(statistics is not None, message, lm.LumoraError)
        running = (self._take(statistics, name) for name in ("running_mean", "running_var"))
        return self._normalised(params, self._checked(x), *running)

    def train(
        self, params: Params, x: Any, *, key: Any = None, statistics: Any = None
    ) -> tuple[lm.Tensor, Any]:
        x = self._checked(x)
        axes, count = (0, *range(2, x.ndim)), x.size // self.num_features
        message = f"BatchNorm: training needs several values for each channel, not {x.shape}"
        primitives.check(not isinstance(count, int) or count > 1, message)
        mean, variance = lm.mean(widened(x), axis=axes), lm.var(widened(x), axis=axes)
        y = self._normalised(params, x, mean, variance)
        if statistics is None:
            return y, None
        # The running variance is the unbiased one. A dynamic batch of one must not make it NaN.
        values = lm.asarray(count).astype(variance.dtype)
        unbiased = variance * values / lm.maximum(values - 1, 1)
        return y, self._tracked(statistics, running_mean=mean, running_var=unbiased)

    def _checked(self, x: Any) -> lm.Tensor:
        x = lm.asarray(x)
        message = f"BatchNorm: needs [batch, {self.num_features}, *space], not the shape {x.shape}"
        primitives.check(x.shape[1:2] == (self.num_features,), message)
        return x

    def _normalised(self, params: Params, x: lm.Tensor, *moments: Any) -> lm.Tensor:
        affine = (self._take(params, name, self.affine) for name in ("weight", "bias"))
        return lm.batch_norm(x, *moments, *affine, eps=self.eps)

    def _tracked(self, statistics: Params, **seen: lm.Tensor) -> Params:
        batches = lm.asarray(self._take(statistics, "num_batches_tracked")) + 1
        new = {}
        for name, value in stop_gradient(seen).items():
            old = lm.asarray(self._take(statistics, name))
            share = 1 / batches.astype(value.dtype) if self.momentum is None else self.momentum
            new[name] = ((1 - share) * old + share * value).astype(old.dtype)
        # In the order given, since a scan's carry may not change its structure.
        return statistics | new | {"num_batches_tracked": batches}
