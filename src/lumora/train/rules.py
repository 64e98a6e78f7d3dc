"""One table of rules. From the gradient of a node's result, each gives those of its operands."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import lumora as lm
from lumora.graph import Node, primitives
from lumora.train.slopes import SLOPES

# It takes that gradient, the result, the operands, and the node's settings.
Rule: TypeAlias = Callable[[lm.Tensor, lm.Tensor, Sequence[lm.Tensor], Any], Sequence[Any]]
RULES: dict[str, Rule] = {}


def rule(name: str) -> Callable[[Rule], Rule]:
    return lambda function: RULES.setdefault(name, function)


def operands_of(node: Node) -> tuple[str, Sequence[Node], Any]:
    """The name of a node's rule, with what it takes. A call with no rule is its value."""
    if node.op == "call" and node.attr[0] in RULES:
        return node.attr[0], node.inputs[1:], node.attr[1:]
    if node.op == "call":
        return "identity", node.inputs[:1], ()
    if node.op == "reduce":
        return node.attr[0], node.inputs, node.attr[1]
    return node.op, node.inputs, node.attr or ()


def _by_slopes(slopes_of: Callable[..., Any]) -> Rule:
    def scaled(g: lm.Tensor, slope: Any) -> lm.Tensor | None:
        if not isinstance(slope, lm.Tensor):
            return slope and g
        return lm.where(slope, g, 0) if slope.dtype == lm.bool else g * slope

    def apply(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], settings: Any) -> list[Any]:
        slopes = slopes_of(y, *xs, *settings)
        return [scaled(g, slope) for slope in (slopes if len(xs) > 1 else [slopes])]

    return apply


RULES |= {name: _by_slopes(slopes) for name, slopes in SLOPES.items()}
RULES["identity"] = lambda g, y, xs, settings: [g]
RULES["reshape"] = lambda g, y, xs, settings: [lm.reshape(g, xs[0].shape)]


@rule("mark")
def _mark(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], marks: Any) -> list[lm.Tensor]:
    """A value has one mark, and its gradient the other."""
    return [lm.Tensor(primitives.call(("mark", *marks[::-1]), g.node, [g.node]))]


@rule("div")
def _quotient(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], _: Any) -> list[lm.Tensor]:
    return [g / xs[1], -(g / xs[1]) * y]


# Reductions


@rule("sum")
def _sum(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], axes: Any) -> list[lm.Tensor]:
    return [lm.broadcast_to(lm.expand_dims(g, axis=axes), xs[0].shape)]


@rule("max")
def _max(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], axes: Any) -> list[lm.Tensor]:
    """Equal largest values share it."""
    is_smaller = xs[0] < lm.expand_dims(y, axis=axes)
    count = lm.sum(lm.astype(~is_smaller, g.dtype), axis=axes)
    return [lm.where(is_smaller, 0, lm.expand_dims(g / count, axis=axes))]


@rule("prod")
def _product(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], axes: Any) -> list[lm.Tensor]:
    """Each factor gets the product of the others, and a zero cannot be divided out."""
    is_zero = xs[0] == 0
    others = lm.where(is_zero, 1, xs[0])
    rest = lm.prod(others, axis=axes, keepdims=True) / others
    zeros = lm.sum(is_zero, axis=axes, keepdims=True) - is_zero
    # The one other zero stays a factor, which keeps the second derivative right.
    zero = lm.sum(lm.where(is_zero, xs[0], 0), axis=axes, keepdims=True) - lm.where(
        is_zero, xs[0], 0
    )
    return [
        lm.expand_dims(g, axis=axes)
        * lm.where(zeros == 0, rest, lm.where(zeros == 1, rest * zero, 0))
    ]


# These three leave out their maximum, which cancels.


@rule("softmax")
def _softmax(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], axes: Any) -> list[lm.Tensor]:
    return [y * (g - lm.sum(g * y, axis=axes[0], keepdims=True))]


@rule("log_softmax")
def _log_softmax(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], axes: Any) -> list[lm.Tensor]:
    return [g - lm.exp(y) * lm.sum(g, axis=axes[0], keepdims=True)]


@rule("logsumexp")
def _logsumexp(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], axes: Any) -> list[lm.Tensor]:
    return [g * lm.softmax(xs[0], axis=axes[0])]


# Views


@rule("permute")
def _permute(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], order: Any) -> list[lm.Tensor]:
    return [lm.permute_dims(g, [order.index(axis) for axis in range(g.ndim)])]


@rule("broadcast")
def _broadcast(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], _: Any) -> list[lm.Tensor]:
    shape = xs[0].shape
    before = (1,) * (g.ndim - len(shape)) + shape
    repeated = [axis for axis, size in enumerate(before) if size != g.shape[axis]]
    return [lm.reshape(lm.sum(g, axis=repeated), shape)]


def _padded(x: lm.Tensor, axis: int, before: Any, after: Any) -> lm.Tensor:
    return lm.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)])


def _cropped(x: lm.Tensor, starts: Any, shape: Any) -> lm.Tensor:
    return lm.Tensor(primitives.slice_(x.node, tuple(starts), tuple(shape), (1,) * x.ndim))


def _spaced(x: lm.Tensor, axis: int, step: int) -> lm.Tensor:
    """Neighbours along an axis are moved `step` apart, with zeros between them."""
    if step == 1:
        return x
    front, size, back = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wide = _padded(lm.expand_dims(x, axis=axis + 1), axis + 1, 0, step - 1)
    flat = lm.reshape(wide, (*front, size * step, *back))
    return _cropped(flat, [0] * x.ndim, (*front, (size - 1) * step + 1, *back))


@rule("slice")
def _slice(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], settings: Any) -> list[Any]:
    if g.size == 0:
        return [None]
    widths = []
    for axis, (start, step, size) in enumerate(zip(*settings, xs[0].shape, strict=True)):
        g = _spaced(lm.flip(g, axis=axis) if step < 0 else g, axis, abs(step))
        before = start if step > 0 else start - g.shape[axis] + 1
        widths.append((before, size - before - g.shape[axis]))
    return [lm.pad(g, widths)]


@rule("pad")
def _pad(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], settings: Any) -> list[lm.Tensor]:
    return [_cropped(g, settings[0], xs[0].shape)]


@rule("window")
def _window(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], settings: Any) -> list[lm.Tensor]:
    """Each element gathers from the windows that hold it. A scatter could not run in parallel."""
    (axis, step, dilation), taps = settings, g.shape[-1]
    shape, size, reach = xs[0].shape, xs[0].shape[axis], (taps - 1) * dilation
    g = lm.moveaxis(g, -1, axis + 1)
    if (taps, dilation) == (step, 1):  # They lie side by side.
        g = lm.reshape(g, (*shape[:axis], g.shape[axis] * taps, *shape[axis + 1 :]))
        return [_padded(g, axis, 0, size - g.shape[axis])]
    g = _spaced(g, axis, step)
    g = _padded(g, axis, reach, size - g.shape[axis])
    starts = lm.arange(size)[:, None] + (reach - lm.arange(taps) * dilation)
    return [lm.sum(g[(*[slice(None)] * axis, starts, lm.arange(taps))], axis=axis + 1)]


@rule("conv")
def _conv(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], settings: Any) -> list[lm.Tensor]:
    """Both are convolutions too. Through windows, the input's would be stored for each tap."""
    (moves, groups), (x, weight) = settings, (lm.astype(x, g.dtype) for x in xs)
    if g.ndim > len(moves) + 2:  # `vmap` has added an axis.
        return lm.vmap(lambda g, *xs: _conv(g, g, xs, settings))(g, x, weight)
    strides, dilations, befores, _ = zip(*moves, strict=True)
    padding, space = [move[2:] for move in moves], x.shape[2:]
    spread = lm.conv_transpose(
        g,
        weight,
        stride=strides,
        dilation=dilations,
        groups=groups,
        output_padding=[step - 1 for step in strides],
    )
    by_input = _cropped(spread, (0, 0, *befores), x.shape)
    # The batch is summed over, so it takes the place of the channels.
    batch, channels = x.shape[0], weight.shape[1]
    turned = lm.moveaxis(lm.reshape(x, (batch, groups, channels, *space)), (2, 0), (0, 2))
    turned = lm.reshape(turned, (channels, groups * batch, *space))
    taps = lm.conv(
        turned,
        lm.moveaxis(g, 1, 0),
        stride=dilations,
        dilation=strides,
        padding=padding,
        groups=groups,
    )
    return [by_input, _cropped(lm.moveaxis(taps, 0, 1), (0,) * x.ndim, weight.shape)]


# Indexing


@rule("gather")
def _gather(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], _: Any) -> list[lm.Tensor]:
    return [lm.zeros_like(xs[0]).at[tuple(xs[1:])].add(g)]


@rule("scatter")
def _scatter(g: lm.Tensor, y: lm.Tensor, xs: Sequence[lm.Tensor], mode: Any) -> list[lm.Tensor]:
    at, shape = tuple(xs[2:]), xs[2].shape
    if mode == "add" or prod(shape) == 1:
        return [g if mode == "add" else g.at[at].set(0), g[at]]
    # Of the values that are set in one place, only the last is kept.
    turns = lm.reshape(lm.arange(prod(shape)), shape)
    last = lm.zeros(g.shape[: len(at)], dtype=lm.int64).at[at].set(turns)
    is_kept = lm.reshape(last[at] == turns, shape + (1,) * (g.ndim - len(at)))
    return [g.at[at].set(0), lm.where(is_kept, g[at], 0)]
