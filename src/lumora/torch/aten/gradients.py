"""ATen's backward operations. Each is `lumora.train.vjp` of its forward translation."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from torch.fx import Node

import lumora as lm
from lumora.torch.aten import indexing, network
from lumora.torch.aten.table import TABLE, Site, arguments, computed_as, translates
from lumora.train import vjp


def pull_back(function: Callable[..., Any], gradient: lm.Tensor, *operands: Any) -> Any:
    return vjp(function, *(computed_as(x, x.dtype) for x in operands))[1](gradient)


def _forward(site: Site) -> Site:
    """The incoming gradient has the shape and type of the forward result."""
    return Site(site.node.all_input_nodes[0], site.translation)


def _transposed(site: Site, linear: Callable[..., Any], gradient: lm.Tensor) -> lm.Tensor:
    """The gradient of a linear function is the same everywhere, so no operand need be saved."""
    return pull_back(linear, gradient, lm.zeros(site.shape, dtype=site.dtype))[0]


def _linear(name: str, site: Site, gradient: lm.Tensor, x: Any, *settings: Any) -> lm.Tensor:
    forward = partial(TABLE[f"aten.{name}.default"].translate, _forward(site))
    return _transposed(site, lambda x: forward(x, *settings), gradient)


def _adaptive(rank: int, site: Site, gradient: lm.Tensor, x: Any) -> lm.Tensor:
    return _linear(f"_adaptive_avg_pool{rank}d", site, gradient, x, gradient.shape[-rank:])


def _resized(name: str, site: Site, gradient: Any, size: Any, old: Any, *rest: Any) -> lm.Tensor:
    return _linear(name, site, gradient, None, size, *rest)


def _chosen(rank: int, site: Site, gradient: lm.Tensor, x: Any, *settings: Any) -> lm.Tensor:
    """Of equal maxima, only the one that the forward pass chose has a gradient."""
    planes, indices = prod(site.shape[:-rank]), settings[-1]

    def take(x: lm.Tensor) -> lm.Tensor:
        rows, places = (lm.reshape(y, (planes, prod(y.shape[-rank:]))) for y in (x, indices))
        return lm.reshape(lm.take_along_axis(rows, places, axis=1), indices.shape)

    return _transposed(site, take, gradient)


def _edges(site: Site, gradient: lm.Tensor, x: Any, widths: list[Any]) -> lm.Tensor:
    def pad(x: lm.Tensor) -> lm.Tensor:
        for back, before in enumerate(widths[::2], 1):
            places = lm.arange(gradient.shape[-back]) - before
            x = lm.take(x, lm.clip(places, 0, x.shape[-back] - 1), axis=-back)
        return x

    return _transposed(site, pad, gradient)


_of_shape = partial(translates, unread="self")
for _rank in (2, 3):
    _of_shape(f"avg_pool{_rank}d_backward")(partial(_linear, f"avg_pool{_rank}d"))
    _of_shape(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive, _rank))
    _of_shape(f"max_pool{_rank}d_with_indices_backward")(partial(_chosen, _rank))
    _of_shape(f"adaptive_max_pool{_rank}d_backward")(partial(_chosen, _rank))
_of_shape("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")(
    _edges
)
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    translates(f"{_name}_backward")(partial(_resized, _name))


@translates("convolution_backward")
def convolution(site: Site, gradient: Any, x: Any, weight: Any, bias_shape: Any, *rest: Any) -> Any:
    def forward(*operands: Any) -> lm.Tensor:
        return network.convolution(site, *operands, *rest[:-1])

    return pull_back(forward, gradient, x, weight, lm.zeros(gradient.shape[1], dtype=x.dtype))


@translates("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample(site: Site, gradient: Any, x: Any, grid: Any, *rest: Any) -> Any:
    return pull_back(lambda *xs: network.grid_sample(site, *xs, *rest[:-1]), gradient, x, grid)


@translates("_cdist_backward", unread="cdist")
def cross_distances(site: Site, gradient: Any, a: Any, b: Any, p: float, result: Any) -> lm.Tensor:
    a = lm.broadcast_to(a, site.shape)
    return pull_back(lambda a: network.cross_distances(site, a, b, p, None), gradient, a)[0]


@translates("_pdist_backward", unread="pdist")
def pair_distances(site: Site, gradient: Any, x: Any, p: float, result: Any) -> lm.Tensor:
    return pull_back(lambda x: network.pair_distances(_forward(site), x, p), gradient, x)[0]


def _is_sparse(node: Node) -> str:
    return "with sparse=True" if arguments(node)["sparse"] else ""


@translates("_embedding_bag_backward", _is_sparse, unread="offset2bag bag_size")
def embedding_bag(site: Site, gradient: Any, index: Any, offsets: Any, *rest: Any) -> lm.Tensor:
    _, _, chosen, rows, by_frequency, mode, _, weights, *padding = rest

    def forward(table: lm.Tensor) -> lm.Tensor:
        if mode == indexing.BAG_MODES.index("amax"):
            return lm.where(chosen < 0, 0, lm.take_along_axis(table, chosen, axis=0))
        settings: Any = False, mode, False, weights, False, *padding
        return indexing.embedding_bag(_forward(site), table, index, offsets, *settings)[0]

    total = _transposed(site, forward, gradient)
    counts = lm.zeros(rows, dtype=total.dtype).at[index].add(1)
    return total / lm.maximum(counts, 1)[:, None] if by_frequency else total


@translates("_embedding_bag_per_sample_weights_backward", unread="offset2bag")
def bag_weights(site: Site, gradient: Any, table: Any, index: Any, offsets: Any, *rest: Any) -> Any:
    _, mode, *padding = rest

    def forward(weights: lm.Tensor) -> lm.Tensor:
        settings: Any = False, mode, False, weights, False, *padding
        return indexing.embedding_bag(_forward(site), table, index, offsets, *settings)[0]

    return _transposed(site, forward, gradient)


@translates("_softmax_backward_data")
def softmax(site: Site, gradient: lm.Tensor, y: lm.Tensor, dim: int, dtype: Any) -> lm.Tensor:
    """It is given only the result. PyTorch's decomposition would read that three times."""
    gradient, y = (computed_as(x, x.dtype) for x in (gradient, y))
    return y * (gradient - lm.sum(gradient * y, axis=dim if y.ndim else None, keepdims=True))


@translates("masked_scatter_backward")
def masked_scatter(site: Site, gradient: lm.Tensor, mask: lm.Tensor, shape: Any) -> lm.Tensor:
    base = lm.zeros_like(site.operand(gradient))
    return _transposed(site, partial(indexing.masked_scatter, _forward(site), base, mask), gradient)
