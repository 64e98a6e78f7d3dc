"""Operations that create tensors: constants, ranges and random numbers."""

from typing import Any

import torch
from torch.fx import map_arg

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import SEED_KEYWORD, AtenOp, to_compute_dtype, translates


@translates("empty.memory_format empty_strided empty_permuted _efficientzerotensor")
@translates("empty_like new_empty", shape_only="self")
def empty(op: AtenOp, *layout: Any) -> Tensor:
    return lm.zeros(op.shape, dtype=op.dtype)


@translates("full scalar_tensor prims.scalar_tensor")
@translates("full_like fill.Scalar fill.Tensor", shape_only="self")
def full(op: AtenOp, *args: Any) -> Tensor:
    """The fill value is the last argument of each of these operations."""
    return lm.broadcast_to(lm.astype(to_compute_dtype(args[-1], op.dtype), op.dtype), op.shape)


@translates("arange.start_step")
def arange(op: AtenOp, start: Any, end: Any, step: Any = 1) -> Tensor:
    counts = lm.arange(op.shape[0])
    if not op.example.is_floating_point():
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    is_integer = not any(isinstance(x, float | Tensor) for x in (start, step))
    return (counts if is_integer else lm.astype(counts, lm.float64)) * step + start


@translates("prims.iota")
def iota(op: AtenOp, length: Any, *, start: Any, step: Any) -> Tensor:
    return lm.arange(length) * step + start


def random_key(op: AtenOp) -> Tensor:
    """The key for an operation's draws, from the call's seed and a number unique to the operation.

    In a training graph the node carries both, so that the backward pass gets the same key.
    """
    draw: Any = map_arg(op.node.kwargs.get(SEED_KEYWORD), op.translator.look_up)
    seed, number = draw or (op.translator.seed, len(op.translator.values))
    return lm.random.fold_in(lm.random.key(seed), number)


@translates("rand rand_like", shape_only="self")
def rand(op: AtenOp, shape: Any) -> Tensor:
    return lm.random.uniform(random_key(op), op.shape, dtype=op.dtype)


@translates("uniform", shape_only="self")
def uniform(op: AtenOp, x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    largest = torch.finfo(op.example.dtype).max
    op.require(low <= high, "uniform_ expects a range [from, to) with from <= to")
    fits = (low >= -largest) & (high <= largest) & (high - low <= largest)
    op.require(fits, f"uniform_ expects from, to and their distance to fit {op.dtype}")
    return lm.random.uniform(random_key(op), op.shape, dtype=op.dtype, minval=low, maxval=high)


@translates("randn randn_like", shape_only="self")
def randn(op: AtenOp, shape: Any) -> Tensor:
    return lm.random.normal(random_key(op), op.shape, dtype=op.dtype)


@translates("normal_functional", shape_only="self")
def normal_like(op: AtenOp, x: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    return normal(op, mean, std)


@translates("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal(op: AtenOp, mean: Any, std: Any = 1, size: Any = None) -> Tensor:
    op.require(std >= 0, "normal expects all elements of std >= 0.0")
    return randn(op, size) * std + mean


def _comparable(x: Any) -> Any:
    """Turns a symbolic size into a tensor, so that comparing it gives a check for each call."""
    return x if isinstance(x, int | float | Tensor) else lm.asarray(x)


def _require_in_range(op: AtenOp, name: str, *values: Any) -> None:
    """Raises for an integer that the result's dtype cannot hold, which would otherwise wrap."""
    if op.example.is_floating_point() or op.dtype == lm.int64:
        return
    info = None if op.dtype == lm.bool else lm.iinfo(op.dtype)
    lowest, highest = (info.min, min(info.max, lm.iinfo(lm.int64).max)) if info else (0, 1)
    for x in map(_comparable, values):
        op.require((x >= lowest) & (x <= highest), f"{name}: a bound does not fit {op.dtype}")


@translates("randint.low")
def randint(op: AtenOp, low: Any, high: Any, size: Any = None) -> Tensor:
    _require_in_range(op, "randint", low, high - 1)
    is_ordered = _comparable(low) < _comparable(high)
    op.require(is_ordered, "randint expects 'from' to be less than 'to'")
    if is_ordered is False:
        return lm.zeros(op.shape)
    return lm.random.randint(random_key(op), op.shape, low, high, dtype=lm.int64)


@translates("randint")
def randint_below(op: AtenOp, high: Any, size: Any) -> Tensor:
    return randint(op, 0, high)


@translates("randint_like randint_like.low_dtype", shape_only="self")
def randint_like(op: AtenOp, x: Tensor, *limits: Any) -> Tensor:
    return randint(op, *limits) if len(limits) == 2 else randint(op, 0, *limits)


@translates("randperm")
def randperm(op: AtenOp, n: Any) -> Tensor:
    _require_in_range(op, "randperm", n - 1 if n != 0 else 0)
    return lm.random.permutation(random_key(op), n)


@translates("bernoulli")
@translates("bernoulli.p bernoulli.Tensor", shape_only="self")
def bernoulli(op: AtenOp, x: Tensor, p: Any = None) -> Tensor:
    p = x if p is None else p
    op.require((p >= 0) & (p <= 1), "bernoulli expects p to be in [0, 1]")
    return lm.random.uniform(random_key(op), op.shape) < p


@translates("rrelu_with_noise_functional", shape_only="noise")
def rrelu(
    op: AtenOp, x: Tensor, noise: Any, low: Any = 1 / 8, high: Any = 1 / 3, training: bool = False
) -> list[Tensor]:
    """The result, and each element's slope, which the gradient reads."""
    x, slopes = op.operand(x), (low + high) / 2
    if training:
        slopes = op.operand(low + (high - low) * lm.random.uniform(random_key(op), op.shape))
    slopes = lm.where(x <= 0, slopes, lm.ones_like(x))
    return [x * slopes, slopes]


@translates("multinomial")
def multinomial(op: AtenOp, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """As in PyTorch, a class of weight zero is drawn once all others are used up."""
    is_float = op.examples[0].is_floating_point()
    op.require(is_float, "multinomial only supports floating-point weights")
    op.require(_comparable(count) > 0, "multinomial cannot draw fewer than one sample")
    classes = weights.shape[-1]
    spare = classes - count
    if not replacement and isinstance(spare, int) and spare < 0:
        op.require(False, f"multinomial cannot draw {count} of {classes} without replacement")
        return lm.zeros(op.shape)
    weights = lm.astype(weights, lm.float64 if weights.dtype == lm.float64 else lm.float32)
    is_valid = (weights >= 0) & (weights < lm.inf)
    has_weight = lm.any(weights > 0, axis=-1, keepdims=True)
    op.require(is_valid, "multinomial: probability tensor contains `inf`, `nan` or element < 0")
    op.require(has_weight, "invalid multinomial distribution (sum of probabilities <= 0)")
    # Bad weights are replaced, so that the program runs to its end and the checks are reported.
    logits = lm.log(lm.where(is_valid & has_weight, weights, 1))
    if replacement:
        drawn = lm.random.categorical(random_key(op), logits, shape=(count, *logits.shape[:-1]))
        return lm.moveaxis(drawn, 0, -1)
    # The Gumbel top-k trick samples without replacement.
    exponentials = -lm.log1p(-lm.random.uniform(random_key(op), logits.shape))
    return lm.top_k(lm.where(weights > 0, logits - lm.log(exponentials), -lm.inf), count)[1]
