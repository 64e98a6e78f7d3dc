"""Recognises the sliding windows in a sum of products, as in a convolution."""

from typing import NamedTuple

from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.graph import index as ix


class Slide(NamedTuple):
    """A `dimension` of one `factor` is read at `stride * axis + dilation * tap + start`."""

    factor: int
    dimension: int
    axis: Axis
    stride: int
    tap: Axis
    dilation: int
    start: int


def find_slides(factors: list[Expr], kept: Axes, summed: Axes) -> list[Slide]:
    """Those of the first factor that has any. Nothing else may move with their axes."""
    for number, x in enumerate(factors):
        others = {var for i, y in enumerate(factors) if i != number for var in y.free}
        at, found = x.attr.at if x.op == "load" else (), []
        for dimension, position in enumerate(at):
            terms, start = ix.parts(position)
            steps = dict(terms)
            axes, taps = ([a for a in group if steps.get(a, 0) > 0] for group in (kept, summed))
            if (len(steps), len(axes), len(taps)) != (2, 1, 1):
                continue
            (axis,), (tap,) = axes, taps
            elsewhere = {v for i, other in enumerate(at) if i != dimension for v in ix.free(other)}
            is_alone = axis not in others and elsewhere.isdisjoint(steps)
            if is_alone and isinstance(tap.extent, int):
                found.append(Slide(number, dimension, axis, steps[axis], tap, steps[tap], start))
        if found:
            return found
    return []
