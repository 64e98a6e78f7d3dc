"""Small operations on index notation that the laws share."""

from collections.abc import Iterable
from functools import partial, reduce
from math import gcd

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, NonlinearAtom

MAX_FACTORS = 48  # Repeated squaring doubles the number of factors each time, so it needs a limit.


def reduction(kind: str, body: Expr, axes: Axes) -> Expr:
    return ex.make(kind, (body,), body.dtype, tuple(axes)) if axes else body


def product(factors: Iterable[Expr]) -> Expr:
    """The smallest factors meet first, so that the largest is multiplied only once."""
    ordered = sorted(factors, key=lambda x: ex.volume(ex.axes_of(x)))
    return reduce(partial(ex.compute, "mul"), ordered)


def zero_unless(condition: Expr, value: Expr) -> Expr:
    return ex.compute("select", condition, value, ex.const(0, value.dtype))


def is_within(position: Index, size: Index) -> Expr:
    return ex.all_of(map(ex.is_nonnegative, (position, size - 1 - position)))


def guarded(root: Expr) -> Expr:
    """`root` with loads that give zero out of bounds."""
    return ex.replace_outermost(
        root, lambda x: ex.load(x.attr._replace(guarded=True)) if x.op == "load" else None
    )


def factorise(root: Expr, into_sums: bool = True) -> tuple[list[Expr], list[Axis]]:
    """The normal form of a sum of products: its factors, and the axes that are summed.

    With more than `MAX_FACTORS`, all of `root` is returned as one factor.
    """
    factors: list[Expr] = []
    summed: list[Axis] = []

    def visit(x: Expr) -> None:
        if len(factors) > MAX_FACTORS:
            return
        if x.op == "mul":
            visit(x.args[0])
            visit(x.args[1])
        elif x.op == "neg" or (x.op == "div" and x.args[0].value != 1):
            visit(x.args[0])
            one = ex.const(1 if x.op == "div" else -1, x.dtype)
            factors.append(ex.compute("div", one, x.args[1]) if x.op == "div" else one)
        elif x.op == "sum" and into_sums:
            # A sum that is a factor twice, as in a square, needs other axes the second time.
            axes = [Axis(f"{a}_{len(summed)}", a.extent) if a in summed else a for a in x.attr]
            summed.extend(axes)
            visit(ex.substitute(x.args[0], {a: b.index for a, b in zip(x.attr, axes, strict=True)}))
        else:
            factors.append(x)

    visit(root)
    return ([root], []) if len(factors) > MAX_FACTORS else (factors, summed)


def divided_axis(root: Expr) -> tuple[Axis, Axis, Axis] | None:
    """An axis that an index divides by a factor of its extent, and the two axes that it holds."""
    for atom in (a for x in ex.walk([root]) for i in x.indices for a in ix.atoms(i)):
        if not (isinstance(atom, NonlinearAtom) and atom.op in ("//", "%")):
            continue
        terms, start = ix.parts(atom.left)
        for axis, step in terms:
            if isinstance(axis, Axis) and step == 1 and not start and isinstance(atom.right, int):
                quotient, remainder = ix.divide(axis.extent, atom.right)
                if remainder == 0 and ix.high(quotient) > 1:
                    return axis, Axis(f"{axis}h", quotient), Axis(f"{axis}l", atom.right)
    return None


def as_position(x: Expr) -> Index | None:
    """A float as an `Index`, if it is exactly a whole number that depends on positions alone."""
    if x.op == "const" and float(x.value).is_integer() and abs(float(x.value)) < 2**24:
        return int(x.value)
    if x.op != "cast" or (index := ex.as_index(x.args[0])) is None:
        return None
    return index if _is_exact(index, x.dtype) else None


def fold_positions(x: Expr) -> Expr:
    """Turns `float(i) - float(j)` into `float(i - j)`, where that changes no value."""
    if x.op == "abs" and (position := as_position(x.args[0])) is not None:
        signed = (ex.compute("cast", ex.integer(n), dtype=x.dtype) for n in (position, -position))
        return ex.compute("select", ex.is_nonnegative(position), *signed)
    if x.op not in ("add", "mul", "neg", "less") or x.args[0].dtype not in dtypes.FLOATS:
        return x
    a, b = as_position(x.args[0]), as_position(x.args[-1])
    if a is None or b is None or (x.op == "mul" and not isinstance(b, int)):
        return x
    if x.op == "less":
        return ex.is_nonnegative(b - a - 1)
    result = -a if x.op == "neg" else a + b if x.op == "add" else a * b
    return (
        ex.compute("cast", ex.integer(result), dtype=x.dtype) if _is_exact(result, x.dtype) else x
    )


def _is_exact(index: Index, dtype: dtypes.DType) -> bool:
    is_wide = dtype in (dtypes.float32, dtypes.float64)
    return is_wide and max(-ix.low(index), ix.high(index)) <= 2 ** (np.finfo(dtype).nmant + 1)


def with_reduced_conditions(root: Expr) -> Expr:
    """`2 * i - 1 >= 0` becomes `i - 1 >= 0`, so that equal conditions are spelled alike."""

    def reduced(x: Expr) -> Expr | None:
        if x.op != "holds":
            return None
        return ex.is_nonnegative(x.attr // gcd(*(step for _, step in ix.parts(x.attr)[0])))

    return ex.replace_outermost(root, reduced)
