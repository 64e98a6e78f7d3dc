"""ATen's backward operations. Nearly all are `lumora.train.vjp` of the forward rule."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from torch.fx import Node

import lumora as lm
from lumora import Tensor
from lumora.torch.aten import network
from lumora.torch.aten.indexing import BAG_MODES, masked_scatter, pool_bags
from lumora.torch.aten.table import TABLE, AtenOp, arguments, to_compute_dtype, translates
from lumora.train import vjp


def _pull_back(function: Callable[..., Any], gradient: Tensor, *operands: Any) -> Any:
    """The gradients of `function` at `operands`, with halves computed in float32."""
    return vjp(function, *(to_compute_dtype(x, x.dtype) for x in operands))[1](gradient)


def _forward_op(op: AtenOp) -> AtenOp:
    """A stand-in for the forward operation: the incoming gradient has its shape and dtype."""
    return AtenOp(op.node.all_input_nodes[0], op.translator)


def _transpose(op: AtenOp, linear: Callable[..., Any], gradient: Tensor) -> Tensor:
    """A linear function's gradient is the same at any input, so zeros stand in for the input."""
    return _pull_back(linear, gradient, lm.zeros(op.shape, dtype=op.dtype))[0]


def _linear_backward(name: str, op: AtenOp, gradient: Tensor, x: Any, *settings: Any) -> Tensor:
    """The gradient of the operation `name`, which is linear in `x`."""
    forward = partial(TABLE[f"aten.{name}.default"].translate, _forward_op(op))
    return _transpose(op, lambda x: forward(x, *settings), gradient)


def _adaptive_backward(rank: int, op: AtenOp, gradient: Tensor, x: Any) -> Tensor:
    return _linear_backward(f"_adaptive_avg_pool{rank}d", op, gradient, x, gradient.shape[-rank:])


def _upsample_backward(
    name: str, op: AtenOp, gradient: Any, size: Any, old: Any, *rest: Any
) -> Tensor:
    return _linear_backward(name, op, gradient, None, size, *rest)


def _max_pool_backward(rank: int, op: AtenOp, gradient: Tensor, x: Any, *settings: Any) -> Tensor:
    """Of equal maxima, only the one that the forward pass chose has a gradient."""
    planes, indices = prod(op.shape[:-rank]), settings[-1]

    def take(x: Tensor) -> Tensor:
        rows, positions = (lm.reshape(y, (planes, prod(y.shape[-rank:]))) for y in (x, indices))
        return lm.reshape(lm.take_along_axis(rows, positions, axis=1), indices.shape)

    return _transpose(op, take, gradient)


def _replication_pad_backward(op: AtenOp, gradient: Tensor, x: Any, widths: list[Any]) -> Tensor:
    def pad(x: Tensor) -> Tensor:
        for from_end, before in enumerate(widths[::2], 1):
            positions = lm.arange(gradient.shape[-from_end]) - before
            x = lm.take(x, lm.clip(positions, 0, x.shape[-from_end] - 1), axis=-from_end)
        return x

    return _transpose(op, pad, gradient)


_ignoring_input = partial(translates, shape_only="self")
for _rank in (2, 3):
    _ignoring_input(f"avg_pool{_rank}d_backward")(partial(_linear_backward, f"avg_pool{_rank}d"))
    _ignoring_input(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_backward, _rank))
    _ignoring_input(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    _ignoring_input(f"adaptive_max_pool{_rank}d_backward")(partial(_max_pool_backward, _rank))
    _ignoring_input(f"fractional_max_pool{_rank}d_backward")(partial(_max_pool_backward, _rank))
for _rank in (1, 2, 3):
    _ignoring_input(f"replication_pad{_rank}d_backward")(_replication_pad_backward)
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    translates(f"{_name}_backward")(partial(_upsample_backward, _name))


@translates("convolution_backward")
def convolution(op: AtenOp, gradient: Any, x: Any, weight: Any, bias_shape: Any, *rest: Any) -> Any:
    """`rest` is the forward operation's settings, and then a mask of the gradients to compute."""

    def forward(*operands: Any) -> Tensor:
        return network.convolution(op, *operands, *rest[:-1])

    return _pull_back(forward, gradient, x, weight, lm.zeros(gradient.shape[1], dtype=x.dtype))


@translates("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample(op: AtenOp, gradient: Any, x: Any, grid: Any, *rest: Any) -> Any:
    return _pull_back(lambda *xs: network.grid_sample(op, *xs, *rest[:-1]), gradient, x, grid)


@translates("_cdist_backward", shape_only="cdist")
def cross_distances(op: AtenOp, gradient: Any, a: Any, b: Any, p: float, result: Any) -> Tensor:
    a = lm.broadcast_to(a, op.shape)
    return _pull_back(lambda a: network.cross_distances(op, a, b, p, None), gradient, a)[0]


@translates("_pdist_backward", shape_only="pdist")
def pair_distances(op: AtenOp, gradient: Any, x: Any, p: float, result: Any) -> Tensor:
    return _pull_back(lambda x: network.pair_distances(_forward_op(op), x, p), gradient, x)[0]


def _is_sparse(node: Node) -> str:
    return "with sparse=True" if arguments(node)["sparse"] else ""


@translates("_embedding_bag_backward", _is_sparse, shape_only="offset2bag bag_size")
def embedding_bag(op: AtenOp, gradient: Any, index: Any, offsets: Any, *rest: Any) -> Tensor:
    max_rows, rows, scale_by_frequency, mode, _sparse, weights, *padding = rest[2:]

    def forward(table: Tensor) -> Tensor:
        if mode == BAG_MODES.index("amax"):
            return lm.where(max_rows < 0, 0, lm.take_along_axis(table, max_rows, axis=0))
        return pool_bags(_forward_op(op), table, index, offsets, mode, weights, *padding)[0]

    total = _transpose(op, forward, gradient)
    counts = lm.zeros(rows, dtype=total.dtype).at[index].add(1)
    return total / lm.maximum(counts, 1)[:, None] if scale_by_frequency else total


@translates("_embedding_bag_per_sample_weights_backward", shape_only="offset2bag")
def embedding_bag_weights(
    op: AtenOp, gradient: Any, table: Any, index: Any, offsets: Any, *rest: Any
) -> Any:
    _offset2bag, mode, *padding = rest

    def forward(weights: Tensor) -> Tensor:
        return pool_bags(_forward_op(op), table, index, offsets, mode, weights, *padding)[0]

    return _transpose(op, forward, gradient)


@translates("_softmax_backward_data")
def softmax(op: AtenOp, gradient: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    """Only the forward result `y` is given. PyTorch's decomposition would read it three times."""
    gradient, y = (to_compute_dtype(x, x.dtype) for x in (gradient, y))
    return y * (gradient - lm.sum(gradient * y, axis=dim if y.ndim else None, keepdims=True))


@translates("masked_scatter_backward")
def masked_scatter_backward(op: AtenOp, gradient: Tensor, mask: Tensor, shape: Any) -> Tensor:
    base = lm.zeros_like(op.operand(gradient))
    return _transpose(op, partial(masked_scatter, _forward_op(op), base, mask), gradient)


@translates("_weight_norm_interface_backward", shape_only="saved_norms")
def weight_norm(op: AtenOp, gradient: Any, v: Tensor, g: Tensor, norms: Any, dim: int) -> Any:
    others = tuple(axis for axis in range(v.ndim) if axis != dim % v.ndim)

    def forward(v: Tensor, g: Tensor) -> Tensor:
        return v * (g * lm.rsqrt(lm.sum(v * v, axis=others, keepdims=True)))

    return _pull_back(forward, gradient, v, g)
