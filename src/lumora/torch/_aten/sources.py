"""New tensors: constant, counting and random."""

from typing import Any

from torch.fx import map_arg

import lumora as lm
from lumora.torch._aten.table import DRAW, Site, computed_as, translates


@translates(
    "empty.memory_format empty_strided empty_permuted empty_like new_empty _efficientzerotensor",
    unread="self",
)
def empty(site: Site, *layout: Any) -> lm.Tensor:
    return lm.zeros(site.shape, dtype=site.dtype)


@translates("full full_like fill.Scalar fill.Tensor scalar_tensor", unread="self")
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
    return lm.random.uniform(key_of(site), site.shape, dtype=site.dtype, minval=low, maxval=high)


@translates("randn randn_like", unread="self")
def randn(site: Site, shape: Any) -> lm.Tensor:
    return lm.random.normal(key_of(site), site.shape, dtype=site.dtype)


@translates("normal_functional", unread="self")
def normal_like(site: Site, x: lm.Tensor, mean: Any = 0, std: Any = 1) -> lm.Tensor:
    return randn(site, x) * std + mean


@translates("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal(site: Site, mean: Any, std: Any = 1, size: Any = None) -> lm.Tensor:
    return randn(site, size) * std + mean


@translates("randint.low")
def randint(site: Site, low: Any, high: Any, size: Any = None) -> lm.Tensor:
    return lm.random.randint(key_of(site), site.shape, low, high, dtype=lm.int64)


@translates("randint")
def randint_below(site: Site, high: Any, size: Any) -> lm.Tensor:
    return randint(site, 0, high)


@translates("randint_like randint_like.low_dtype", unread="self")
def randint_like(site: Site, x: lm.Tensor, *ends: Any) -> lm.Tensor:
    return randint(site, *(0, *ends)[-2:])


@translates("randperm")
def randperm(site: Site, n: Any) -> lm.Tensor:
    return lm.random.permutation(key_of(site), n)


@translates("bernoulli")
@translates("bernoulli.p bernoulli.Tensor", unread="self")
def bernoulli(site: Site, x: lm.Tensor, p: Any = None) -> lm.Tensor:
    return lm.random.uniform(key_of(site), site.shape) < (x if p is None else p)


@translates("multinomial")
def multinomial(site: Site, weights: lm.Tensor, count: int, replacement: bool = False) -> lm.Tensor:
    logits = lm.log(lm.astype(weights, lm.float32))
    if replacement:
        drawn = lm.random.categorical(key_of(site), logits, shape=(count, *logits.shape[:-1]))
        return lm.moveaxis(drawn, 0, -1)
    # The first to finish among exponential clocks that run at these rates.
    clocks = -lm.log1p(-lm.random.uniform(key_of(site), logits.shape))
    return lm.top_k(lm.where(weights > 0, logits - lm.log(clocks), -lm.inf), count)[1]
