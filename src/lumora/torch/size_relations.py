"""Reads from a traced program which sizes of its inputs depend on which others."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lumora.formats import DEFAULT_MAX_BATCH, batch_name, parse_input_axis
from lumora.torch.capture import CapturedProgram, input_examples
from lumora.torch.dynamic_sizes import symbol_aliases
from lumora.torch.symbols import sympy_expr
from lumora.torch.tensors import MAX_SIZE, size_hint
from lumora.train import named_leaves

Axis: TypeAlias = tuple[int, int]  # A flat input's position, and one of its axes.

_aten = torch.ops.aten
_INDEX_VIEWS = (_aten.unsqueeze, _aten.view, _aten.reshape, _aten.expand, _aten.to, _aten._to_copy)
_INDEX_COPIES = (_aten.slice, _aten.alias, _aten.clone)


def input_sizes(program: ExportedProgram) -> dict[Axis, Any]:
    """The size of each axis of each input, which may be a `SymInt`."""
    tensors = [(i, x) for i, x in enumerate(input_examples(program)) if torch.is_tensor(x)]
    return {(i, axis): n for i, x in tensors for axis, n in enumerate(x.shape)}


def index_equalities(program: ExportedProgram) -> Iterator[Any]:
    """`x[arange(n)]` ties `x`'s size to `n` if the example's are equal. PyTorch has no such guard.

    This is how Transformers reads the rows of an attention mask.
    """
    for node in program.graph.find_nodes(op="call_function", target=_aten.index.Tensor):
        source, indices = node.args
        for size, index in zip(source.meta["val"].shape, indices, strict=False):
            while _keeps_indices(index):
                index = index.args[0]
            if _operator(index) is _aten.arange:
                length = index.meta["val"].shape[0]
                sides = sympy_expr(size), sympy_expr(length)
                if all(x.is_Symbol for x in sides) and size_hint(size) == size_hint(length):
                    yield sympy.Eq(*sides)


def _keeps_indices(node: Any) -> bool:
    """Whether a node holds the same integers as its first operand."""
    if _operator(node) is _aten.add:
        return bool(node.args[1] == 0)
    if _operator(node) in _INDEX_COPIES:
        before, after = ([*map(sympy_expr, x.meta["val"].shape)] for x in (node.args[0], node))
        return before == after
    return _operator(node) in _INDEX_VIEWS


def _operator(node: Node | None) -> Any:
    return node and getattr(node.target, "overloadpacket", None)


def dependent_axes(
    sizes: Mapping[Axis, Any], conditions: Sequence[Any], named: Collection[Axis]
) -> set[Axis]:
    """The `named` axes, and all others that have to change when those do."""
    exprs = {axis: sympy_expr(n) for axis, n in sizes.items()}
    hints = {x: sympy.Integer(size_hint(sizes[axis])) for axis, x in exprs.items() if x.is_Symbol}
    order = [*hints, *sorted({s for x in exprs.values() for s in x.free_symbols}, key=str)]
    varying = {exprs[axis] for axis in named if exprs[axis].is_Symbol}
    for axis in named:  # For a product such as `a * b` to vary, one of its factors is enough.
        if (symbols := exprs[axis].free_symbols) and not symbols & varying:
            varying.add(min(symbols, key=order.index))
    equalities = [x for x in conditions if isinstance(x, sympy.Eq)]
    for equality in equalities * len(equalities):  # A chain of them may come in any order.
        fixed = {x: hints[x] for x in hints if x in equality.free_symbols - varying}
        rest = sympy.expand((equality.lhs - equality.rhs).xreplace(fixed))
        if fixed and len(rest.free_symbols) == 1:
            alone = [x for x in equality.args if x in fixed]
            if alone or not equality.rhs.is_zero:  # `a % b == 0` leaves `a` free to vary.
                varying.add((alone or [*fixed])[0])
    return {axis for axis, x in exprs.items() if x.free_symbols & varying} | set(named)


def _labels_and_bounds(
    captured: CapturedProgram, dims: Mapping[str, Any], batch: str | None
) -> tuple[dict[str, Any], dict[Any, int]]:
    """The SymPy size of each `INPUT:AXIS`, and the bounds that the program or the user gives."""
    names = {i: name for name, i in named_leaves(captured.inputs).items() if isinstance(i, int)}
    aliases = symbol_aliases(captured.size_guards)
    labels = {
        f"{names[i]}:{axis}": sympy_expr(n).xreplace(aliases)
        for (i, axis), n in input_sizes(captured.program).items()
    }
    ranges = captured.program.range_constraints.items()
    bounds = {x.xreplace(aliases): int(span.upper) for x, span in ranges if span.upper <= MAX_SIZE}
    given = {key: getattr(bound, "max", bound) for key, bound in dims.items()}
    if batch is not None:
        for key in [batch] if parse_input_axis(batch) else [f"{x}:0" for x in names.values()]:
            default = bounds.get(labels.get(key), DEFAULT_MAX_BATCH)
            given.setdefault(key, given.get(batch_name(batch), default))
    for key, label in labels.items():
        bound = given.get(key, given.get(key.replace(":", "_")))
        if isinstance(bound, int):
            bounds[label] = bound
    return labels, bounds


def with_index_ties(
    captured: CapturedProgram, dims: Mapping[str, Any], batch: str | None
) -> CapturedProgram:
    """Ties each size that has no bound to the size whose `arange` indexes it."""
    _, bounds = _labels_and_bounds(captured, dims, batch)
    aliases = symbol_aliases(captured.size_guards)
    ties = [
        tie
        for tie in index_equalities(captured.program)
        if any(aliases.get(x, x) not in bounds for x in tie.args)
    ]
    return replace(captured, size_guards=[*captured.size_guards, *ties])


def with_implied_bounds(
    captured: CapturedProgram, dims: Mapping[str, Any], batch: str | None
) -> dict[str, Any]:
    """`dims`, and a bound for each size that has none and follows from others, as `n + 1` does."""
    labels, bounds = _labels_and_bounds(captured, dims, batch)
    aliases = symbol_aliases(captured.size_guards)
    equalities = [x.xreplace(aliases) for x in captured.size_guards if isinstance(x, sympy.Eq)]
    differences = [label - bound for label, bound in bounds.items()]
    differences += [x.lhs - x.rhs for x in equalities if isinstance(x, sympy.Eq)]
    values = {x: sympy.Integer(bound) for x, bound in bounds.items() if x.is_Symbol}
    for difference in differences * len(labels):
        rest = difference.xreplace(values)
        if len(rest.free_symbols) == 1:
            (symbol,) = rest.free_symbols
            offset, term = rest.as_coeff_Add()
            scale, factor = term.as_coeff_Mul()
            if factor == symbol:
                values[symbol] = sympy.floor(-offset / scale)
    implied = {
        key: int(label.xreplace(values))
        for key, label in labels.items()
        if label.free_symbols and label not in bounds and label.free_symbols <= values.keys()
    }
    return implied | dict(dims)
