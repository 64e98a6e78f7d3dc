"""Operators that draw random numbers. ONNX fixes their distributions, but not their generator."""

import lumora as lm
from lumora import Tensor, random
from lumora.onnx import trace_state, values
from lumora.onnx.dtypes import DType
from lumora.onnx.table import operator, require
from lumora.onnx.values import Ints, Sizes, Value


def _key(seed: float | None) -> Tensor:
    """A distinct key for each node, from the call's seed and the node's `seed` attribute."""
    state = trace_state.current()
    state.draws += 1
    own = 0 if seed is None else lm.bitcast(lm.asarray(seed, dtype=lm.float64), lm.int64)
    return random.fold_in(random.fold_in(random.key(state.seed), state.draws), own)


def _sampling_dtype(dtype: DType) -> DType:
    return lm.float64 if dtype == lm.float64 else lm.float32


@operator("RandomNormal")
def normal(
    *, shape: Sizes, dtype: DType, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return (random.normal(_key(seed), shape, dtype=_sampling_dtype(dtype)) * scale + mean).astype(
        dtype
    )


@operator("RandomNormalLike")
def normal_like(
    x: Value, *, mean: float, scale: float, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    return normal(shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("RandomUniform")
def uniform(
    *, shape: Ints, dtype: DType, low: float, high: float, seed: float | None = None
) -> Tensor:
    return random.uniform(_key(seed), shape, dtype=dtype, minval=low, maxval=high)


@operator("RandomUniformLike")
def uniform_like(
    x: Value, *, low: float, high: float, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    return uniform(shape=x.shape, dtype=dtype, low=low, high=high, seed=seed)


@operator("Bernoulli")
def bernoulli(p: Value, *, dtype: DType | None = None, seed: float | None = None) -> Tensor:
    drawn = random.uniform(_key(seed), p.shape, dtype=_sampling_dtype(p.dtype)) < values.upcast(p)
    return drawn.astype(p.dtype if dtype is None else dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: DType, sample_size: int, seed: float | None = None
) -> Tensor:
    require(logits.ndim == 2, f"needs a row of logits for each example, not {logits.shape}")
    drawn = random.categorical(_key(seed), logits, shape=(sample_size, logits.shape[0]))
    return drawn.mT.astype(dtype)


@operator("Dropout")
def dropout(
    x: Value, ratio: Value = None, training: Value = None, *, seed: int | None = None
) -> tuple[Value, Tensor]:
    """Outside training it is the identity."""
    if training is None or (values.is_constant(training) and not values.as_number(training)):
        return x, lm.ones(x.shape, lm.bool)
    rate = 0.5 if ratio is None else values.upcast(ratio).reshape(())
    rate = lm.where(values.as_tensor(training).reshape(()), rate, 0.0)
    kept, wide = random.uniform(_key(seed), x.shape) >= rate, values.upcast(x)
    return lm.where(kept, wide / (1 - rate).astype(wide.dtype), 0), kept
