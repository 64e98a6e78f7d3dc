"""New tensors: constant, counting and random."""

from typing import Any

import torch
from torch.fx import map_arg

import lumora as lm
from lumora.torch.aten.table import DRAW, Site, computed_as, translates


@translates(
    "empty.memory_format empty_strided empty_permuted empty_like new_empty _efficientzerotensor",
    unread="self",
)
def empty(site: Site, *layout: Any) -> lm.Tensor:
    return lm.zeros(site.shape, dtype=site.dtype)


@translates(
    "full full_like fill.Scalar fill.Tensor scalar_tensor prims.scalar_tensor", unread="self"
)
def full(site: Site, *args: Any) -> lm.Tensor:
    return lm.broadcast_to(lm.astype(computed_as(args[-1], site.dtype), site.dtype), site.shape)


@translates("arange.start_step")
def arange(site: Site, start: Any, end: Any, step: Any = 1) -> lm.Tensor:
    counts = lm.arange(site.shape[0])
    if not site.example.is_floating_point():
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    is_whole = not any(isinstance(x, float | lm.Tensor) for x in (start, step))
    return (counts if is_whole else lm.astype(counts, lm.float64)) * step + start


@translates("prims.iota")
def iota(site: Site, length: Any, *, start: Any, step: Any, requires_grad: bool) -> lm.Tensor:
    return lm.arange(length) * step + start


def key_of(site: Site) -> lm.Tensor:
    """PyTorch's generator gives each call a seed, and each operation a key of its own."""
    draw: Any = map_arg(site.node.kwargs.get(DRAW), site.translation.look_up)
    seed, number = draw or (site.translation.seed, len(site.translation.values))
    return lm.random.fold_in(lm.random.key(seed), number)


@translates("rand rand_like", unread="self")
def rand(site: Site, shape: Any) -> lm.Tensor:
    return lm.random.uniform(key_of(site), site.shape, dtype=site.dtype)


@translates("uniform", unread="self")
def uniform(site: Site, x: lm.Tensor, low: float = 0, high: float = 1) -> lm.Tensor:
    largest = torch.finfo(site.example.dtype).max
    site.require(low <= high, "uniform_ expects a range [from, to) with from <= to")
    fits = (low >= -largest) & (high <= largest) & (high - low <= largest)
    site.require(fits, f"uniform_ expects from, to and their distance to fit {site.dtype}")
    return lm.random.uniform(key_of(site), site.shape, dtype=site.dtype, minval=low, maxval=high)


@translates("randn randn_like", unread="self")
def randn(site: Site, shape: Any) -> lm.Tensor:
    return lm.random.normal(key_of(site), site.shape, dtype=site.dtype)


@translates("normal_functional", unread="self")
def normal_like(site: Site, x: lm.Tensor, mean: Any = 0, std: Any = 1) -> lm.Tensor:
    return normal(site, mean, std)


@translates("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal(site: Site, mean: Any, std: Any = 1, size: Any = None) -> lm.Tensor:
    site.require(std >= 0, "normal expects all elements of std >= 0.0")
    return randn(site, size) * std + mean


def _comparable(x: Any) -> Any:
    """A symbolic size is compared at each call, as a tensor."""
    return x if isinstance(x, int | float | lm.Tensor) else lm.asarray(x)


def _require_in_range(site: Site, name: str, *values: Any) -> None:
    """An integer that the result's type cannot hold would wrap round."""
    if site.example.is_floating_point() or site.dtype == lm.int64:
        return
    info = None if site.dtype == lm.bool else lm.iinfo(site.dtype)
    least, most = (info.min, min(info.max, lm.iinfo(lm.int64).max)) if info else (0, 1)
    for x in map(_comparable, values):
        site.require((x >= least) & (x <= most), f"{name}: a bound does not fit {site.dtype}")


@translates("randint.low")
def randint(site: Site, low: Any, high: Any, size: Any = None) -> lm.Tensor:
    _require_in_range(site, "randint", low, high - 1)
    is_ordered = _comparable(low) < _comparable(high)
    site.require(is_ordered, "randint expects 'from' to be less than 'to'")
    if is_ordered is False:
        return lm.zeros(site.shape)
    return lm.random.randint(key_of(site), site.shape, low, high, dtype=lm.int64)


@translates("randint")
def randint_below(site: Site, high: Any, size: Any) -> lm.Tensor:
    return randint(site, 0, high)


@translates("randint_like randint_like.low_dtype", unread="self")
def randint_like(site: Site, x: lm.Tensor, *ends: Any) -> lm.Tensor:
    return randint(site, *(0, *ends)[-2:])


@translates("randperm")
def randperm(site: Site, n: Any) -> lm.Tensor:
    _require_in_range(site, "randperm", n - 1 if n != 0 else 0)
    return lm.random.permutation(key_of(site), n)


@translates("bernoulli")
@translates("bernoulli.p bernoulli.Tensor", unread="self")
def bernoulli(site: Site, x: lm.Tensor, p: Any = None) -> lm.Tensor:
    p = x if p is None else p
    site.require((p >= 0) & (p <= 1), "bernoulli expects p to be in [0, 1]")
    return lm.random.uniform(key_of(site), site.shape) < p


@translates("multinomial")
def multinomial(site: Site, weights: lm.Tensor, count: int, replacement: bool = False) -> lm.Tensor:
    """As in PyTorch, a class of weight zero is drawn once all others are used up."""
    is_float = site.examples[0].is_floating_point()
    site.require(is_float, "multinomial only supports floating-point weights")
    site.require(_comparable(count) > 0, "multinomial cannot draw fewer than one sample")
    classes = weights.shape[-1]
    if not replacement and isinstance(spare := classes - count, int) and spare < 0:
        site.require(False, f"multinomial cannot draw {count} of {classes} without replacement")
        return lm.zeros(site.shape)
    weights = lm.astype(weights, lm.float64 if weights.dtype == lm.float64 else lm.float32)
    is_valid = (weights >= 0) & (weights < lm.inf)
    has_weight = lm.any(weights > 0, axis=-1, keepdims=True)
    site.require(is_valid, "multinomial: probability tensor contains `inf`, `nan` or element < 0")
    site.require(has_weight, "invalid multinomial distribution (sum of probabilities <= 0)")
    # Bad weights are replaced, so that the program runs to its end and the checks are reported.
    logits = lm.log(lm.where(is_valid & has_weight, weights, 1))
    if replacement:
        drawn = lm.random.categorical(key_of(site), logits, shape=(count, *logits.shape[:-1]))
        return lm.moveaxis(drawn, 0, -1)
    # The first to finish among exponential clocks that run at these rates.
    clocks = -lm.log1p(-lm.random.uniform(key_of(site), logits.shape))
    return lm.top_k(lm.where(weights > 0, logits - lm.log(clocks), -lm.inf), count)[1]
