"""The VJP rule of each primitive, and of the composed functions that need their own.

A rule takes the cotangent `g` of a node's output, that output `y`, the operands `xs` and the node's
`attr`. It returns the operands' cotangents in order. None, or a list that stops short, means zero.
Rules for elementwise functions are made from the table in `derivatives.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.graph import Node, depends_on_data, primitives
from lumora.train.derivatives import DERIVATIVES

Operands: TypeAlias = Sequence[Tensor]
VJPRule: TypeAlias = Callable[[Tensor, Tensor, Operands, Any], Sequence[Tensor | None]]


def operand_cotangents(node: Node, g: Tensor) -> list[tuple[Node, Tensor | None]]:
    """Pairs each operand of `node` with its share of the node's cotangent `g`."""
    name, operands, attr = node.op, node.inputs, node.attr or ()
    if node.op == "reduce":
        name, attr = node.attr
    elif node.op == "call":
        name, operands, attr = node.attr[0], node.inputs[1:], node.attr[1:]
        if name not in _RULES:  # Differentiate the primitives that it is composed of.
            return [(node.inputs[0], g)]
    cotangents = _RULES[name](g, Tensor(node), [Tensor(x) for x in operands], attr)
    return list(zip(operands, cotangents, strict=False))


def _elementwise(derivatives_of: Any, g: Tensor, y: Tensor, xs: Operands, attr: Any) -> list[Any]:
    def scale(derivative: Tensor | int | None) -> Tensor | None:
        if not isinstance(derivative, Tensor):
            return None if derivative is None else g
        return lm.where(derivative, g, 0) if derivative.dtype == lm.bool else g * derivative

    derivatives = derivatives_of(y, *xs, *attr)
    return [scale(x) for x in derivatives] if len(xs) > 1 else [scale(derivatives)]


def _mark(g: Tensor, y: Tensor, xs: Operands, marks: Any) -> Operands:
    """A mark from `lumora.distributed` has an annotation for the value, and one for `g`."""
    forward, backward = marks
    return [Tensor(primitives.call(("mark", backward, forward), g.node, [g.node]))]


def _max(g: Tensor, y: Tensor, xs: Operands, axes: Any) -> Operands:
    """Ties for the maximum share the cotangent equally."""
    is_smaller = xs[0] < lm.expand_dims(y, axis=axes)
    ties = lm.sum(lm.astype(~is_smaller, g.dtype), axis=axes)
    return [lm.where(is_smaller, 0, lm.expand_dims(g / ties, axis=axes))]


def _prod(g: Tensor, y: Tensor, xs: Operands, axes: Any) -> Operands:
    """Each factor gets the product of the others. Zeros cannot be divided out, so count them."""
    is_zero = xs[0] == 0
    nonzeros, zeros = lm.where(is_zero, 1, xs[0]), lm.where(is_zero, xs[0], 0)
    other_nonzeros = lm.prod(nonzeros, axis=axes, keepdims=True) / nonzeros
    other_zero_count = lm.sum(is_zero, axis=axes, keepdims=True) - is_zero
    # A single other zero stays a factor, which keeps the second derivative right.
    other_zero = lm.sum(zeros, axis=axes, keepdims=True) - zeros
    with_zeros = lm.where(other_zero_count == 1, other_nonzeros * other_zero, 0)
    others = lm.where(other_zero_count == 0, other_nonzeros, with_zeros)
    return [lm.expand_dims(g, axis=axes) * others]


def _broadcast(g: Tensor, y: Tensor, xs: Operands, _: Any) -> Operands:
    shape = xs[0].shape
    aligned = (1,) * (g.ndim - len(shape)) + shape
    repeated = [axis for axis, size in enumerate(aligned) if size != g.shape[axis]]
    return [lm.reshape(lm.sum(g, axis=repeated), shape)]


def _slice(g: Tensor, y: Tensor, xs: Operands, attr: Any) -> Operands:
    if g.size == 0:
        return []
    starts, steps = attr
    if depends_on_data(*g.shape) and set(steps) != {1}:  # It may be empty, with no gaps to fill.
        places = (
            a + lm.arange(n) * step for a, n, step in zip(starts, g.shape, steps, strict=True)
        )
        grid = tuple(lm.meshgrid(*places, indexing="ij"))
        return [lm.zeros(xs[0].shape, g.dtype).at[grid].set(g)]
    widths = []
    for axis, (start, step, size) in enumerate(zip(starts, steps, xs[0].shape, strict=True)):
        g = _dilate(lm.flip(g, axis=axis) if step < 0 else g, axis, abs(step))
        before = start if step > 0 else start - g.shape[axis] + 1
        widths.append((before, size - before - g.shape[axis]))
    return [lm.pad(g, widths)]


def _window(g: Tensor, y: Tensor, xs: Operands, attr: Any) -> Operands:
    """Each element gathers from the windows that contain it. A scatter would run serially."""
    (axis, step, dilation), taps = attr, g.shape[-1]
    shape, size, reach = xs[0].shape, xs[0].shape[axis], (taps - 1) * dilation
    g = lm.moveaxis(g, -1, axis + 1)
    if taps == step and dilation == 1:  # The windows are adjacent, and do not overlap.
        g = lm.reshape(g, (*shape[:axis], g.shape[axis] * taps, *shape[axis + 1 :]))
        return [_pad_axis(g, axis, 0, size - g.shape[axis])]
    g = _dilate(g, axis, step)
    g = _pad_axis(g, axis, reach, size - g.shape[axis])
    windows = lm.arange(size)[:, None] + (reach - lm.arange(taps) * dilation)
    leading_axes = (slice(None),) * axis
    return [lm.sum(g[(*leading_axes, windows, lm.arange(taps))], axis=axis + 1)]


def _conv(g: Tensor, y: Tensor, xs: Operands, attr: Any) -> Operands:
    """Both cotangents are convolutions. The rule for windows would materialise one for each tap."""
    spatial_axes, groups = attr
    x, weight = (lm.astype(operand, g.dtype) for operand in xs)
    if g.ndim > len(spatial_axes) + 2:  # `vmap` has added an axis.
        return lm.vmap(lambda g, *xs: _conv(g, g, xs, attr))(g, x, weight)
    strides, dilations, befores, afters = zip(*spatial_axes, strict=True)
    extra = [stride - 1 for stride in strides]
    padded_dx = lm.conv_transpose(
        g, weight, stride=strides, dilation=dilations, groups=groups, output_padding=extra
    )
    # For the weight, `g` is the filter. The batch is summed over, so it swaps with the channels.
    batch, channels, space = x.shape[0], weight.shape[1], x.shape[2:]
    swapped = lm.moveaxis(lm.reshape(x, (batch, groups, channels, *space)), (2, 0), (0, 2))
    swapped = lm.reshape(swapped, (channels, groups * batch, *space))
    filters, padding = lm.moveaxis(g, 1, 0), list(zip(befores, afters, strict=True))
    taps = lm.conv(
        swapped, filters, stride=dilations, dilation=strides, padding=padding, groups=groups
    )
    dx = _crop(padded_dx, (0, 0, *befores), x.shape)
    return [dx, _crop(lm.moveaxis(taps, 0, 1), (0,) * x.ndim, weight.shape)]


def _scatter(g: Tensor, y: Tensor, xs: Operands, mode: Any) -> Operands:
    indices, shape = tuple(xs[2:]), xs[2].shape
    if mode == "add":
        return [g, g[indices]]
    if prod(shape) == 1:
        return [g.at[indices].set(0), g[indices]]
    # Where an index repeats, only the last write survives, and only it gets a cotangent.
    order = lm.reshape(lm.arange(prod(shape)), shape)
    last_write = lm.zeros(g.shape[: len(indices)], dtype=lm.int64).at[indices].set(order)
    survives = lm.reshape(last_write[indices] == order, shape + (1,) * (g.ndim - len(indices)))
    return [g.at[indices].set(0), lm.where(survives, g[indices], 0)]


def _pad_axis(x: Tensor, axis: int, before: Any, after: Any) -> Tensor:
    return lm.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)])


def _crop(x: Tensor, starts: Any, shape: Any) -> Tensor:
    return Tensor(primitives.slice_(x.node, tuple(starts), tuple(shape), (1,) * x.ndim))


def _dilate(x: Tensor, axis: int, step: int) -> Tensor:
    """Move neighbours along an axis `step` apart, with zeros between them."""
    if step == 1:
        return x
    front, size, back = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wide = _pad_axis(lm.expand_dims(x, axis=axis + 1), axis + 1, 0, step - 1)
    flat = lm.reshape(wide, (*front, size * step, *back))
    return _crop(flat, [0] * x.ndim, (*front, (size - 1) * step + 1, *back))


_RULES: dict[str, VJPRule] = {
    **{name: partial(_elementwise, derivatives) for name, derivatives in DERIVATIVES.items()},
    "div": lambda g, y, xs, _: [g / xs[1], -(g / xs[1]) * y],
    "mark": _mark,
    # Reductions
    "sum": lambda g, y, xs, axes: [lm.broadcast_to(lm.expand_dims(g, axis=axes), xs[0].shape)],
    "max": _max,
    "prod": _prod,
    # These three subtract a maximum for stability. It cancels, so it needs no gradient.
    "softmax": lambda g, y, xs, attr: [y * (g - lm.sum(g * y, axis=attr[0], keepdims=True))],
    "log_softmax": lambda g, y, xs, attr: [g - lm.exp(y) * lm.sum(g, axis=attr[0], keepdims=True)],
    "logsumexp": lambda g, y, xs, attr: [g * lm.softmax(xs[0], axis=attr[0])],
    # Views
    "reshape": lambda g, y, xs, _: [lm.reshape(g, xs[0].shape)],
    "permute": lambda g, y, xs, axes: [lm.permute_dims(g, [axes.index(i) for i in range(g.ndim)])],
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": lambda g, y, xs, attr: [_crop(g, attr[0], xs[0].shape)],
    "window": _window,
    "conv": _conv,
    # Indexing
    "gather": lambda g, y, xs, _: [lm.zeros_like(xs[0]).at[tuple(xs[1:])].add(g)],
    "scatter": _scatter,
}
