"""Layer, RMS, group and batch normalisation."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import lumora as lm
from lumora.graph import primitives
from lumora.nn.layers.base import Layer, Params, check_sizes, get_param, upcast


def _init_affine(shape: Any, affine: bool, bias: bool) -> Params:
    if not affine:
        return {}
    return {"weight": lm.ones(shape)} | ({"bias": lm.zeros(shape)} if bias else {})


@dataclass(frozen=True)
class _TrailingNorm(Layer):
    normalized_shape: int | tuple[int, ...]
    _: KW_ONLY
    affine: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, "normalized_shape")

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
        return _init_affine(self.normalized_shape, self.affine, bias=self.bias)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        weight = get_param(self, params, "weight", self.affine)
        bias = get_param(self, params, "bias", self.affine and self.bias)
        return lm.layer_norm(x, weight, bias, axis=self._axes(x), eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class RMSNorm(_TrailingNorm):
    """A mean square of one over the last axes."""

    eps: float = 1e-6

    def init(self, key: Any) -> Params:
        return _init_affine(self.normalized_shape, self.affine, bias=False)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        weight = get_param(self, params, "weight", self.affine)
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
        check_sizes(self, "num_groups", "num_channels")
        message = f"GroupNorm: cannot split {self.num_channels} into {self.num_groups} groups"
        primitives.check(self.num_channels % self.num_groups == 0, message)

    def init(self, key: Any) -> Params:
        return _init_affine(self.num_channels, self.affine, bias=True)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        affine = (get_param(self, params, name, self.affine) for name in ("weight", "bias"))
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
        check_sizes(self, "num_features")

    def init(self, key: Any) -> Params:
        return _init_affine(self.num_features, self.affine, bias=True)

    def init_statistics(self) -> Params:
        return {
            "running_mean": lm.zeros(self.num_features),
            "running_var": lm.ones(self.num_features),
            "num_batches_tracked": lm.zeros((), dtype=lm.int64),
        }

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        message = "BatchNorm: pass statistics=, from init_statistics() or from training"
        primitives.check(statistics is not None, message, lm.LumoraError)
        running = (get_param(self, statistics, name) for name in ("running_mean", "running_var"))
        return self._normalise(params, self._checked(x), *running)

    def train(
        self, params: Params, x: Any, *, key: Any = None, statistics: Any = None
    ) -> tuple[lm.Tensor, Any]:
        x = self._checked(x)
        axes, count = (0, *range(2, x.ndim)), x.size // self.num_features
        message = f"BatchNorm: training needs several values for each channel, not {x.shape}"
        primitives.check(not isinstance(count, int) or count > 1, message)
        mean, variance = lm.mean(upcast(x), axis=axes), lm.var(upcast(x), axis=axes)
        y = self._normalise(params, x, mean, variance)
        if statistics is None:
            return y, None
        # The running variance is the unbiased one. A dynamic batch of one must not make it NaN.
        n = lm.asarray(count).astype(variance.dtype)
        unbiased = variance * n / lm.maximum(n - 1, 1)
        return y, self._update_statistics(statistics, running_mean=mean, running_var=unbiased)

    def _checked(self, x: Any) -> lm.Tensor:
        x = lm.asarray(x)
        message = f"BatchNorm: needs [batch, {self.num_features}, *space], not the shape {x.shape}"
        primitives.check(x.shape[1:2] == (self.num_features,), message)
        return x

    def _normalise(self, params: Params, x: lm.Tensor, *moments: Any) -> lm.Tensor:
        affine = (get_param(self, params, name, self.affine) for name in ("weight", "bias"))
        return lm.batch_norm(x, *moments, *affine, eps=self.eps)

    def _update_statistics(self, statistics: Params, **observed: lm.Tensor) -> Params:
        batches = lm.asarray(get_param(self, statistics, "num_batches_tracked")) + 1
        new = {}
        # `lm.train` is imported on first use, so inference starts without it.
        for name, value in lm.train.stop_gradient(observed).items():
            old = lm.asarray(get_param(self, statistics, name))
            rate = 1 / batches.astype(value.dtype) if self.momentum is None else self.momentum
            new[name] = ((1 - rate) * old + rate * value).astype(old.dtype)
        # The keys keep their order, since a scan's carry may not change its structure.
        return statistics | new | {"num_batches_tracked": batches}
