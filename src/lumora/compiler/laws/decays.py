"""Factors that split by position: `f(i, j) = f(i, m) * shift(j, m)`, for any `m` between them.

A decay is one. It is split at a chunk's edge, and never at position 0, so both parts are decays
over shorter distances. Nothing like `0.9 ** -j` is ever formed.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.facts import SUMMED_TYPES
from lumora.compiler.laws.masks import depends_on_distance
from lumora.compiler.laws.site import Site
from lumora.compiler.laws.writing import Writer
from lumora.graph import dtypes, primitives
from lumora.graph import index as ix
from lumora.graph.index import Index
from lumora.graph.interpreter import constant_value
from lumora.graph.node import ELEMENTWISE, VIEWS, Node, walk
from lumora.graph.rewriting import rebuild

# How far `b ** n` may be from the product of its two half powers, in roundings. An exponential's
# relative error grows with its exponent, to about RELATIVE_ROUNDINGS. Its absolute error does not.
RELATIVE_ROUNDINGS, ABSOLUTE_ROUNDINGS = 256, 8
PROBES = (0.9, -0.9)  # An input may be a base, or a rate of either sign.


class Decay(NamedTuple):
    shift: Callable[[Index, Index], Expr]
    deviation: Expr | None = None  # If it is not proved: a number that must not be above zero.


def as_decay(site: Site, x: Expr, i: Axis, j: Axis, direction: int) -> Decay | None:
    """`direction` is the sign of `i - j`."""
    x = notation.guarded(x)
    if x.op == "cast" and x.args[0].dtype in SUMMED_TYPES:  # It was computed in another precision.
        inner = as_decay(site, x.args[0], i, j, direction)
        return inner and inner._replace(
            shift=lambda *ends: ex.compute("cast", inner.shift(*ends), dtype=x.dtype)
        )
    if x.op == "exp2" and _difference(x.args[0], i, j, 0, j.index) is not None:

        def shift(source: Index, edge: Index) -> Expr:
            exponent = _difference(x.args[0], i, j, source, edge)
            assert exponent
            return ex.compute("exp2", exponent)

        return Decay(shift)
    return _as_power(site, x, i, j, direction) if depends_on_distance(x, i, j) else None


@lru_cache(maxsize=1 << 10)  # An exponent may use one term many times.
def _difference(x: Expr, i: Axis, j: Axis, source: Index, edge: Index) -> Expr | None:
    """`x` at `j = source` less `x` at `j = edge`, unless that depends on `i`.

    Terms are subtracted before they are scaled, for nearby values of a long sum subtract exactly.
    """
    if j not in x.free:
        return ex.const(0, x.dtype)
    if (position := notation.as_position(x)) is not None:
        distance = ix.substitute(position, {j: source}) - ix.substitute(position, {j: edge})
        is_plain = all(atom is j or j not in atom.free for atom, _ in ix.parts(position)[0])
        return ex.compute("cast", ex.integer(distance), dtype=x.dtype) if is_plain else None
    is_scaled = x.op in ("mul", "div") and x.args[1].free.isdisjoint((i, j))
    if x.op == "mul" and x.args[0].free.isdisjoint((i, j)):
        return _difference(ex.make("mul", x.args[::-1], x.dtype), i, j, source, edge)
    if x.op in ("add", "neg") or is_scaled:
        varying = x.args[:1] if is_scaled else x.args
        parts = [part for arg in varying if (part := _difference(arg, i, j, source, edge))]
        if len(parts) < len(varying):
            return None
        return ex.compute(x.op, *parts, *x.args[len(parts) :])
    if i in x.free:
        return None
    return ex.compute(
        "add", ex.substitute(x, {j: source}), ex.compute("neg", ex.substitute(x, {j: edge}))
    )


def _as_power(site: Site, x: Expr, i: Axis, j: Axis, direction: int) -> Decay | None:
    """A function of the distance is a power if each value is the product of those at its halves.

    That is tested on every distance. If the base is an input, it is tested now on a made-up one,
    and in each call on the real one.
    """

    def is_input(node: Node) -> bool:
        is_literal = node.op in ("const", "arange", "weight") or node in site.facts.constant
        return not is_literal and node.op not in (*ELEMENTWISE, *VIEWS, "gather")

    # The factor is 1 at the distance `start`.
    for start in (0, 1, -1):

        def power(distance: Index, start: int = start) -> Expr:
            return ex.substitute(x, {i: direction * (distance + start), j: 0})

        deviation = _deviation(power, i.high + 1 - start)
        node = Writer(site.nodes, {}).node(deviation, ())
        inputs = [*filter(is_input, walk(node.inputs, stop=is_input))]
        if any(y.dtype not in dtypes.FLOATS or ix.free(ix.count(y.shape)) for y in inputs):
            return None
        for probe in PROBES:
            given = {y: primitives.constant(probe, y.dtype) for y in inputs}
            (probed,) = rebuild([node], {y: primitives.broadcast(given[y], y.shape) for y in given})
            if (found := constant_value(probed)) is not None and found <= 0:
                return Decay(lambda a, b: power(direction * (b - a)), deviation if inputs else None)
    return None


def _deviation(power: Callable[[Index], Expr], length: int) -> Expr:
    distance = Axis("distance", length).index
    whole = power(distance)
    halves = ex.compute("mul", power(distance // 2), power((distance + 1) // 2))
    limits = np.finfo(whole.dtype)

    def number(value: float) -> Expr:
        return ex.const(value, whole.dtype)

    error = ex.compute("abs", ex.compute("add", whole, ex.compute("neg", halves)))
    relative = ex.compute("mul", ex.compute("abs", whole), number(RELATIVE_ROUNDINGS * limits.eps))
    absolute = number(ABSOLUTE_ROUNDINGS * limits.eps)
    allowed = ex.compute("select", ex.compute("less", relative, absolute), relative, absolute)
    allowed = ex.compute("add", allowed, number(limits.tiny))
    excess = ex.compute("add", error, ex.compute("neg", allowed))
    return notation.reduction("max", excess, sorted(ex.axes_of(excess), key=lambda a: a.key))
