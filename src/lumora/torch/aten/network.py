"""Matrix products, distances, convolution, pooling and resizing."""

from functools import partial
from math import prod
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates

# PyTorch numbers these options of `grid_sample`.
_GRID_MODES, _GRID_PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


@translates("mm _int_mm")
def matmul(op: AtenOp, a: Tensor, b: Tensor) -> Tensor:
    return op.operand(a) @ op.operand(b)


def _unmerged_batch_shape(x: Tensor) -> tuple[Any, ...]:
    """The leading axes of `x` before the reshape that merged them, if there was one."""
    before = x.node.inputs[0].shape if x.node.op == "reshape" else x.shape
    return before[:-2] if before[-2:] == x.shape[-2:] else x.shape[:1]


@translates("bmm")
def batched_matmul(op: AtenOp, a: Tensor, b: Tensor) -> Tensor:
    """PyTorch merges batch and head axes for `bmm`. Splitting them again keeps indices affine."""
    batch = max(map(_unmerged_batch_shape, (a, b)), key=len)
    a, b = (lm.reshape(x, batch + x.shape[1:]) for x in (a, b))
    return lm.reshape(matmul(op, a, b), op.shape)


@translates("addmm")
def addmm(
    op: AtenOp, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    total = matmul(op, a, b) * op.unrounded_operand(alpha)
    return total if beta == 0 else total + op.operand(bias) * op.unrounded_operand(beta)


@translates("addbmm")
def addbmm(op: AtenOp, bias: Any, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    """A sum of products over the batch is one product, with the batch in the contracted axis."""
    count, rows, depth = a.shape
    a, b = lm.permute_dims(a, (1, 0, 2)), lm.reshape(b, (count * depth, b.shape[2]))
    return addmm(op, bias, lm.reshape(a, (rows, count * depth)), b, **factors)


@translates("_trilinear")
def trilinear(op: AtenOp, *args: Any) -> Tensor:
    """`args` are three tensors, the axes to insert into each, and the axes to sum over."""
    a, b, c = (lm.expand_dims(x, axis=new) for x, new in zip(args[:3], args[3:6], strict=True))
    return lm.sum(op.operand(a) * op.operand(b) * op.operand(c), axis=args[6])


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return lm.linalg.vector_norm(a - b, axis=-1, ord=p)


@translates("_cdist_forward")
def cross_distances(op: AtenOp, a: Any, b: Any, p: float, compute_mode: Any) -> Tensor:
    return _distances(a[..., None, :], b[..., None, :, :], p)


@translates("_pdist_forward")
def pair_distances(op: AtenOp, x: Tensor, p: float = 2) -> Tensor:
    """The pairs of rows are numbered through the upper triangle, row by row."""
    rows, pairs = lm.arange(x.shape[0]), lm.arange(op.shape[0])
    starts = rows * x.shape[0] - rows * (rows + 1) // 2
    first = lm.searchsorted(starts, pairs, side="right") - 1
    return _distances(x[first], x[pairs - starts[first] + first + 1], p)


def _per_axis(setting: Any, rank: int) -> list[Any]:
    """A setting with one value for each spatial axis. PyTorch lets one value stand for all."""
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    return values * rank if len(values) == 1 else values


@translates("convolution")
def convolution(
    op: AtenOp,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    conv = partial(lm.conv_transpose, output_padding=output_padding) if transposed else lm.conv
    return conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


def _pool(op: AtenOp, rank: int, pool: Any, x: Tensor, size: Any, **settings: Any) -> Tensor:
    """Calls one of Lumora's pooling functions. Unlike PyTorch's, they need a batch axis."""
    batched = x if x.ndim == rank + 2 else x[None]
    return lm.reshape(pool(batched, size, **settings), op.shape)


def _max_pool(
    rank: int,
    op: AtenOp,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    settings = {"stride": stride or size, "padding": padding, "dilation": dilation}
    pools = lm.max_pool, lm.max_pool_indices
    return [_pool(op, rank, pool, x, size, ceil_mode=ceil_mode, **settings) for pool in pools]


def _average_pool(
    rank: int,
    op: AtenOp,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    size, stride, padding = (_per_axis(value, rank) for value in (size, stride or size, padding))
    pool = partial(_pool, op, rank, lm.avg_pool, size=size, stride=stride)
    if divisor_override is None:
        return pool(x, padding=padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    # After explicit padding every window is full, so each mean has the divisor `prod(size)`.
    axes = zip(x.shape[-rank:], op.shape[-rank:], size, stride, padding, strict=True)
    widths = [(pad, max((n - 1) * step + k - old - pad, 0)) for old, n, k, step, pad in axes]
    padded = lm.pad(op.operand(x), [(0, 0)] * (x.ndim - rank) + widths)
    if op.example.is_floating_point():
        return pool(padded) * (prod(size) / divisor_override)
    return lm.round(pool(lm.astype(padded, lm.float64)) * prod(size)) / divisor_override


def _adaptive_average_pool(rank: int, op: AtenOp, x: Tensor, size: Any) -> Tensor:
    return _pool(op, rank, lm.adaptive_avg_pool, x, size)


def _adaptive_max_pool(rank: int, op: AtenOp, x: Tensor, size: Any) -> list[Tensor]:
    pools = lm.adaptive_max_pool, lm.adaptive_max_pool_indices
    return [_pool(op, rank, pool, x, size) for pool in pools]


def _fractional_max_pool(rank: int, op: AtenOp, x: Any, size: Any, _: Any, draws: Any) -> Any:
    """Each plane has a number in [0, 1) for each axis, which decides where its windows start."""
    planes, space = prod(x.shape[:-rank]), x.shape[-rank:]
    draws = lm.reshape(draws[: x.shape[0] if x.ndim == rank + 2 else 1], (planes, rank))
    draws = op.operand(lm.flip(draws, axis=1) if rank == 2 else draws)  # In 2D the width is first.
    positions = lm.zeros((planes, 1, 1), dtype=lm.int64)  # As `[plane, window, element]`.
    for axis, (old, new, k) in enumerate(zip(space, op.shape[-rank:], size, strict=True)):
        windows, draw = lm.arange(new), draws[:, axis, None]
        stride = op.operand(op.operand(old - k) / op.operand(max(new - 1, 1)))
        starts = lm.floor(op.operand(op.operand(op.operand(windows) + draw) * stride))
        starts = lm.astype(starts - lm.floor(op.operand(draw * stride)), lm.int64)
        own = lm.where(windows == new - 1, old - k, starts)[..., None] + lm.arange(k)
        shape = planes, positions.shape[1] * new, positions.shape[2] * k
        positions = lm.reshape(positions[:, :, None, :, None] * old + own[:, None, :, None], shape)
    values = lm.take_along_axis(lm.reshape(x, (planes, 1, prod(space))), positions, axis=-1)
    best = lm.argmax(values, axis=-1, keepdims=True)
    return [lm.reshape(lm.take_along_axis(y, best, axis=-1), op.shape) for y in (values, positions)]


for _rank in (2, 3):
    translates(f"fractional_max_pool{_rank}d")(partial(_fractional_max_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    translates(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    translates(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))


def _resize(
    mode: str, op: AtenOp, x: Tensor, size: Any, align_corners: bool, *scales: float | None
) -> Tensor:
    scale = scales if scales and None not in scales else None
    settings: dict[str, Any] = {"mode": mode, "align_corners": align_corners, "scale": scale}
    return lm.resize(x, size, antialias=True, fixed_point=x.dtype == lm.uint8, **settings)


translates("_upsample_bilinear2d_aa")(partial(_resize, "linear"))
translates("_upsample_bicubic2d_aa")(partial(_resize, "cubic"))


@translates("grid_sampler_2d grid_sampler_3d")
def grid_sample(
    op: AtenOp, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    settings: Any = {"mode": _GRID_MODES[mode], "padding": _GRID_PADDINGS[padding]}
    return lm.grid_sample(x, grid, align_corners=align_corners, **settings)
