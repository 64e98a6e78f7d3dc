"""`matmul`, `vecdot`, `einsum` and `tensordot`. Each is broadcast products and sums."""

import re
import sys
from collections.abc import Collection, Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import Node, are_equal, dtypes, primitives
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, high
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axes, as_axis, as_int, broadcast_shapes
from lumora.ops.promotion import Operand, common_type, compute_type, tensor
from lumora.ops.views import broadcast_from

Labels = list[Hashable]
LabelSizes = dict[Hashable, Index]
_MAX_OPTIMAL_FACTORS = 5  # The search for the best order of products takes factorial time.
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _factors(name: str, x1: Operand, x2: Operand) -> tuple[Node, Node, DType]:
    """Both operands in the type in which they are summed, and the type of the result."""
    a, b = tensor(name, x1), tensor(name, x2)
    dtype = common_type([a, b])
    if dtype == dtypes.bool_:
        check(False, f"{name}: cannot take {dtype}", DTypeError)
    if not a.shape or not b.shape:
        check(False, f"{name}: cannot contract {a.shape} with {b.shape}: a scalar has no axis")
    wide = compute_type(dtype)
    return primitives.cast(a.node, wide), primitives.cast(b.node, wide), dtype


def _check_lengths(name: str, a: Node, i: int, b: Node, j: int) -> None:
    if a.shape[i] != b.shape[j]:
        problem = f"{name}: cannot contract {a.shape} with {b.shape}: {a.shape[i]} != {b.shape[j]}"
        check(are_equal(a.shape[i], b.shape[j], problem), problem)


def sum_of_products(name: str, factors: Sequence[Node], axes: Sequence[int]) -> Node:
    """The product of `factors`, which are broadcast together, summed over `axes`."""
    shape = broadcast_shapes(name, [x.shape for x in factors])
    broadcast = [primitives.broadcast(x, shape) for x in factors]
    product = reduce(partial(primitives.elementwise, "mul"), broadcast)
    return primitives.reduce("sum", product, [axis % len(shape) for axis in axes])


def _contract(name: str, a: Node, b: Node, axis: int, dtype: DType) -> Tensor:
    return Tensor(primitives.cast(sum_of_products(name, [a, b], [axis]), dtype))


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    a, b, dtype = _factors("matmul", x1, x2)
    if len(b.shape) == 1:
        _check_lengths("matmul", a, -1, b, -1)
        return _contract("matmul", a, b, -1, dtype)
    _check_lengths("matmul", a, -1, b, -2)
    if len(a.shape) > 1:
        broadcast_shapes("matmul's leading axes", [a.shape[:-2], b.shape[:-2]])
        b = primitives.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _contract("matmul", primitives.reshape(a, (*a.shape, 1)), b, -2, dtype)


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    a, b, dtype = _factors("vecdot", x1, x2)
    i, j = (as_axis("vecdot", axis, len(x.shape)) for x in (a, b))
    _check_lengths("vecdot", a, i, b, j)
    a = primitives.permute(a, (*range(i), *range(i + 1, len(a.shape)), i))
    b = primitives.permute(b, (*range(j), *range(j + 1, len(b.shape)), j))
    return _contract("vecdot", a, b, -1, dtype)


def matrix_transpose(x: Operand, /) -> Tensor:
    x = tensor("matrix_transpose", x)
    if x.ndim < 2:
        check(False, f"matrix_transpose: needs a matrix, not the shape {x.shape}")
    return Tensor(primitives.permute(x.node, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)))


class _LabelledNode(NamedTuple):
    """An operand, with a label for each of its axes."""

    node: Node
    labels: Labels


def _aligned(x: _LabelledNode, labels: Labels, sizes: LabelSizes) -> Node:
    """`x` with an axis for each of `labels`, along which it repeats if it had none."""
    order = tuple([x.labels.index(label) for label in labels if label in x.labels])
    shape = tuple([sizes[label] if label in x.labels else 1 for label in labels])
    node = primitives.reshape(primitives.permute(x.node, order), shape)
    return primitives.broadcast(node, tuple([sizes[label] for label in labels]))


def _labelled(node: Node, labels: Labels, sizes: LabelSizes) -> _LabelledNode:
    """An operand without the axes that broadcast, and with its diagonal where labels repeat."""
    labels = [label for label, size in zip(labels, node.shape, strict=True) if size != 1]
    node = primitives.reshape(node, tuple([sizes[label] for label in labels]))
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return _LabelledNode(node, labels)
    shape = tuple([sizes[label] for label in distinct])
    grid = [broadcast_from(primitives.arange(sizes[k]), distinct.index(k), shape) for k in labels]
    return _LabelledNode(primitives.gather(node, grid), distinct)


def _summed(factors: Sequence[_LabelledNode], needed: Labels, sizes: LabelSizes) -> _LabelledNode:
    """The product of `factors`, summed over the labels that are not `needed`."""
    present = dict.fromkeys(label for x in factors for label in x.labels)
    kept = [label for label in dict.fromkeys(needed) if label in present]
    labels = kept + [label for label in present if label not in kept]
    operands = [_aligned(x, labels, sizes) for x in factors]
    return _LabelledNode(sum_of_products("einsum", operands, range(len(kept), len(labels))), kept)


def _contraction_order(
    factors: list[_LabelledNode], output: Labels, sizes: LabelSizes
) -> list[Collection[int]]:
    """Which factors to multiply at each step. Their product goes to the end of the list."""
    if len(factors) < 3:
        return [range(len(factors))]
    numbers = {label: number for number, label in enumerate(sizes)}
    described: list[Any] = []
    for x in factors:
        shape = [high(size) for size in x.node.shape]
        described += [np.broadcast_to(False, shape), [numbers[label] for label in x.labels]]
    result = [numbers[label] for label in output if sizes[label] != 1]
    method = "optimal" if len(factors) <= _MAX_OPTIMAL_FACTORS else "greedy"
    return np.einsum_path(*described, result, optimize=(method, sys.maxsize))[0][1:]


def _einstein_sum(name: str, operands: list[Tensor], terms: list[Labels], output: Labels) -> Tensor:
    """Einstein summation of `operands`, whose axes have the labels `terms`, into `output`."""
    dtype = common_type(operands)
    check(dtype != dtypes.bool_, f"{name}: cannot take {dtype}", DTypeError)
    sizes: LabelSizes = {}
    for x, labels in zip(operands, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = " with ".join(str(x.shape) for x in operands)
                problem = f"{name}: cannot contract {shapes}: {sizes[label]} != {size}"
                check(are_equal(sizes[label], size, problem), problem)
    nodes = [primitives.cast(x.node, compute_type(dtype)) for x in operands]
    factors = [_labelled(node, labels, sizes) for node, labels in zip(nodes, terms, strict=True)]
    for i, one in enumerate(factors):  # What only one operand has is summed before any product.
        needed = output + [k for j, other in enumerate(factors) if j != i for k in other.labels]
        factors[i] = _summed([one], [label for label in one.labels if label in needed], sizes)
    for step in _contraction_order(factors, output, sizes):
        chosen = [factors[i] for i in sorted(step)]
        factors = [x for i, x in enumerate(factors) if i not in step]
        factors.append(_summed(chosen, output + [k for x in factors for k in x.labels], sizes))
    return Tensor(primitives.cast(_aligned(factors[0], output, sizes), dtype))


def _labels(term: str, rank: int | None, broadcast: int = 0) -> Labels:
    """The labels of one term of an equation, for an operand of `rank` axes.

    The axes under an ellipsis get negative numbers, counted from the end so that they broadcast.
    For the result, whose `rank` is None, `broadcast` says how many there are.
    """
    match = _TERM.fullmatch(term)
    check(match is not None, f"einsum: {term!r} is not letters with at most one ...", DTypeError)
    assert match is not None
    before, dots, after = match.groups()
    if rank is not None:
        broadcast = rank - len(before + after)
        fits = broadcast >= 0 if dots else broadcast == 0
        check(fits, f"einsum: {term!r} does not label {rank} dimensions")
    return [*before, *range(-broadcast if dots else 0, 0), *after]


def einsum(equation: str, *operands: Operand) -> Tensor:
    """As in NumPy. Operands are multiplied in pairs, in an order that keeps the work low."""
    check(isinstance(equation, str), "einsum: needs an equation, then operands", DTypeError)
    left, arrow, right = equation.replace(" ", "").partition("->")
    given, written = [tensor("einsum", x) for x in operands], left.split(",")
    check(len(written) == len(given), f"einsum: {equation!r} is not for {len(given)} operands")
    terms = [_labels(term, x.ndim) for term, x in zip(written, given, strict=True)]
    used = [label for term in terms for label in term]
    if not arrow:
        used_once = [label for label in used if isinstance(label, str) and used.count(label) == 1]
        right = "..." + "".join(sorted(used_once))
    output = _labels(right, None, len({label for label in used if isinstance(label, int)}))
    fits = set(output) <= set(used) and len(set(output)) == len(output)
    check(fits, f"einsum: the result of {equation!r} repeats a label, or has a new one")
    return _einstein_sum("einsum", given, terms, output)


def tensordot(x1: Operand, x2: Operand, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or two lists of axes."""
    a, b = tensor("tensordot", x1), tensor("tensordot", x2)
    problem = f"tensordot: cannot contract the axes {axes} of {a.shape} and {b.shape}"
    if not isinstance(axes, Sequence):
        check(0 <= as_int("tensordot", axes) <= min(a.ndim, b.ndim), problem)
        axes = range(-axes, 0), range(axes)
    check(len(axes) == 2, problem)
    ours, theirs = as_axes("tensordot", axes[0], a.ndim), as_axes("tensordot", axes[1], b.ndim)
    check([a.shape[i] for i in ours] == [b.shape[j] for j in theirs], problem)
    shared = dict(zip(theirs, ours, strict=True))
    first: Labels = list(range(a.ndim))
    second: Labels = [shared.get(j, a.ndim + j) for j in range(b.ndim)]
    output = [label for label in first + second if label not in ours]
    return _einstein_sum("tensordot", [a, b], [first, second], output)
