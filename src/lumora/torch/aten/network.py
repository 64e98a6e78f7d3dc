"""Products, convolutions and pooling."""

from functools import partial
from math import prod
from typing import Any

import lumora as lm
from lumora.torch.aten.table import Site, translates


@translates("mm _int_mm")
def product(site: Site, a: lm.Tensor, b: lm.Tensor) -> lm.Tensor:
    return site.operand(a) @ site.operand(b)


def _batch_axes(x: lm.Tensor) -> tuple[Any, ...]:
    before = x.node.inputs[0].shape if x.node.op == "reshape" else x.shape
    return before[:-2] if before[-2:] == x.shape[-2:] else x.shape[:1]


@translates("bmm")
def batched_product(site: Site, a: lm.Tensor, b: lm.Tensor) -> lm.Tensor:
    """PyTorch merges the leading axes of a product. Apart, they keep every index plain."""
    batch = max(map(_batch_axes, (a, b)), key=len)
    return lm.reshape(
        product(site, *(lm.reshape(x, batch + x.shape[1:]) for x in (a, b))), site.shape
    )


@translates("addmm")
def add_product(
    site: Site, bias: lm.Tensor, a: lm.Tensor, b: lm.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> lm.Tensor:
    total = product(site, a, b) * site.unrounded(alpha)
    return total if beta == 0 else total + site.operand(bias) * site.unrounded(beta)


@translates("addbmm")
def add_products(site: Site, bias: Any, a: lm.Tensor, b: lm.Tensor, **factors: Any) -> lm.Tensor:
    count, rows, depth = a.shape
    a, b = lm.permute_dims(a, (1, 0, 2)), lm.reshape(b, (count * depth, b.shape[2]))
    return add_product(site, bias, lm.reshape(a, (rows, count * depth)), b, **factors)


@translates("_trilinear")
def trilinear(site: Site, *args: Any) -> lm.Tensor:
    a, b, c = (lm.expand_dims(x, axis=new) for x, new in zip(args[:3], args[3:6], strict=True))
    return lm.sum(site.operand(a) * site.operand(b) * site.operand(c), axis=args[6])


def _distances(a: lm.Tensor, b: lm.Tensor, p: float) -> lm.Tensor:
    return lm.linalg.vector_norm(a - b, axis=-1, ord=p)


@translates("_cdist_forward")
def cross_distances(site: Site, a: Any, b: Any, p: float, compute_mode: Any) -> lm.Tensor:
    return _distances(a[..., None, :], b[..., None, :, :], p)


@translates("_pdist_forward")
def pair_distances(site: Site, x: lm.Tensor, p: float = 2) -> lm.Tensor:
    """Pairs are counted through the upper triangle, row by row."""
    rows, pairs = lm.arange(x.shape[0]), lm.arange(site.shape[0])
    starts = rows * x.shape[0] - rows * (rows + 1) // 2
    first = lm.searchsorted(starts, pairs, side="right") - 1
    return _distances(x[first], x[pairs - starts[first] + first + 1], p)


def _each(setting: Any, rank: int) -> list[Any]:
    """One value may stand for all axes."""
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    return values * rank if len(values) == 1 else values


@translates("convolution")
def convolution(
    site: Site,
    x: lm.Tensor,
    weight: lm.Tensor,
    bias: lm.Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> lm.Tensor:
    rank = weight.ndim - 2
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    steps |= {"output_padding": output_padding} if transposed else {}
    settings: dict[str, Any] = {name: _each(value, rank) for name, value in steps.items()}
    return (lm.conv_transpose if transposed else lm.conv)(
        x, weight, bias, groups=groups, **settings
    )


def _pooled(
    site: Site, rank: int, pool: Any, x: lm.Tensor, size: Any, **settings: Any
) -> lm.Tensor:
    """The batch axis may be missing."""
    batched = x if x.ndim == rank + 2 else x[None]
    return lm.reshape(pool(batched, _each(size, rank), **settings), site.shape)


def _max_pool(
    rank: int,
    site: Site,
    x: lm.Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[lm.Tensor]:
    steps = {"stride": stride or size, "padding": padding, "dilation": dilation}
    settings = {name: _each(value, rank) for name, value in steps.items()}
    pools = lm.max_pool, lm.max_pool_indices
    return [_pooled(site, rank, pool, x, size, ceil_mode=ceil_mode, **settings) for pool in pools]


def _average_pool(
    rank: int,
    site: Site,
    x: lm.Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> lm.Tensor:
    size, stride, padding = (_each(value, rank) for value in (size, stride or size, padding))
    pool = partial(_pooled, site, rank, lm.avg_pool, size=size, stride=stride)
    if divisor_override is None:
        return pool(x, padding=padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    # With zeros under all of its windows, each mean has the same divisor.
    axes = zip(x.shape[-rank:], site.shape[-rank:], size, stride, padding, strict=True)
    widths = [(pad, max((n - 1) * step + k - old - pad, 0)) for old, n, k, step, pad in axes]
    padded = lm.pad(site.operand(x), [(0, 0)] * (x.ndim - rank) + widths)
    if site.example.is_floating_point():
        return pool(padded) * (prod(size) / divisor_override)
    return lm.round(pool(lm.astype(padded, lm.float64)) * prod(size)) / divisor_override


def _adaptive_average_pool(rank: int, site: Site, x: lm.Tensor, size: Any) -> lm.Tensor:
    return _pooled(site, rank, lm.adaptive_avg_pool, x, size)


def _adaptive_max_pool(rank: int, site: Site, x: lm.Tensor, size: Any) -> list[lm.Tensor]:
    pools = lm.adaptive_max_pool, lm.adaptive_max_pool_indices
    return [_pooled(site, rank, pool, x, size) for pool in pools]


for _rank in (2, 3):
    translates(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    translates(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    translates(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))


def _resize(
    mode: str, site: Site, x: lm.Tensor, size: Any, align_corners: bool, *scales: float | None
) -> lm.Tensor:
    scale = scales if scales and None not in scales else None
    settings: dict[str, Any] = {"mode": mode, "align_corners": align_corners, "scale": scale}
    return lm.resize(x, size, antialias=True, fixed_point=x.dtype == lm.uint8, **settings)


translates("_upsample_bilinear2d_aa")(partial(_resize, "linear"))
translates("_upsample_bicubic2d_aa")(partial(_resize, "cubic"))


@translates("grid_sampler_2d grid_sampler_3d")
def grid_sample(
    site: Site, x: lm.Tensor, grid: lm.Tensor, mode: int, padding: int, align_corners: bool
) -> lm.Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return lm.grid_sample(
        x, grid, mode=modes[mode], padding=paddings[padding], align_corners=align_corners
    )
