"""Traces a module, with the sizes that the user named dynamic, and those that depend on them.

A first trace, the probe, leaves every size symbolic, and so shows which ones the model ties to the
named ones. A second trace makes only those dynamic.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import Dim, ExportedProgram

from lumora.errors import LumoraError
from lumora.formats import batch_name, parse_input_axis
from lumora.torch.capture import CapturedProgram, from_program, input_examples, user_inputs
from lumora.torch.example_call import ExampleCall
from lumora.torch.export_errors import explain
from lumora.torch.guards import parse_guards
from lumora.torch.size_relations import Axis, dependent_axes, index_equalities, input_sizes
from lumora.torch.substitution import hide_own_frames, substituted_for_export
from lumora.torch.symbols import sympy_expr

Sizes: TypeAlias = dict[Axis, int]

_MAX_PROBES = 16  # Each is a trace, which takes seconds for a large model.


def from_module(
    module: torch.nn.Module, call: tuple[Any, Any], batch: str | None, dims: Mapping[str, Any]
) -> CapturedProgram:
    """Captures the module in evaluation mode. `call` is the example's `(args, kwargs)`."""
    example = ExampleCall(module, *call)
    named = _named_axes(example, batch, dims)
    modes = {part: part.training for part in module.modules()}
    try:
        return _capture(example.eval(), named)
    finally:
        for part, is_training in modes.items():
            part.training = is_training


def _named_axes(example: ExampleCall, batch: str | None, dims: Mapping[str, Any]) -> list[Axis]:
    ranks = {name: x.ndim for name, x in example.examples.items()}
    keys = [key for key in dims if batch is None or key != batch_name(batch)]
    if batch is not None and parse_input_axis(batch):
        keys.append(batch)
    elif batch is not None:
        keys += [f"{name}:0" for name, rank in ranks.items() if rank]
    axes = []
    for key in dict.fromkeys(keys):
        name, axis = parse_input_axis(key) or ("", 0)
        if axis >= ranks.get(name, 0):
            known = ", ".join(f"{name} ({rank} axes)" for name, rank in ranks.items())
            known = known or 'that are tensors, and none is: use return_tensors="pt"'
            raise LumoraError(f"the size {key!r} is not INPUT:AXIS, for one of the inputs {known}")
        axes.append(([*ranks].index(name), axis))
    return axes


def _capture(example: ExampleCall, named: list[Axis]) -> CapturedProgram:
    tensors = [*example.examples.values()]
    given = {(i, axis): n for i, x in enumerate(tensors) for axis, n in enumerate(x.shape)}
    dynamic = {axis: max(given[axis], 2) for axis in named}  # PyTorch would specialise a 1.
    program, copies = None, dict[Axis, Axis]()
    if len(tensors) == 1 and len(named) == 1:
        with suppress(LumoraError):  # One size of one input seldom needs the probe.
            program = _trace(example, given | dynamic, dynamic, Dim.DYNAMIC)
    if program is None:
        if named and (found := _find_dynamic_axes(example, given, named)):
            dynamic, copies = found
        program = _trace(example, given | dynamic, dynamic, Dim.DYNAMIC)
    captured = from_program(program)
    sizes = {axis: sympy_expr(n) for axis, n in input_sizes(captured.program).items()}
    ties = [sympy.Eq(sizes[a], sizes[b]) for a, b in copies.items()]
    if dynamic.keys() - named:
        ties += index_equalities(program)
    guards = [*captured.size_guards, *ties]
    return replace(captured, inputs=example.inputs, size_guards=guards)


def _find_dynamic_axes(
    example: ExampleCall, given: Sizes, named: list[Axis]
) -> tuple[Sizes, dict[Axis, Axis]] | None:
    """The size to trace each dynamic axis at, and the axis that each one of an unread input copies.

    None if no probe leaves the named axes dynamic.
    """
    fallback = None
    for sizes in islice(_probe_sizes(example, given, named), _MAX_PROBES):
        try:
            program = _trace(example, sizes, [x for x, n in sizes.items() if n > 1], Dim.AUTO)
        except LumoraError:
            continue
        traced = input_sizes(program)
        if not all(sympy_expr(traced[axis]).free_symbols for axis in named):
            continue
        positions = {f"tensors_{i}": i for i in range(len(example.examples))}
        guards = parse_guards(program._guards_code, positions, input_examples(program))
        axes = dependent_axes(traced, [*guards, *index_equalities(program)], named)
        copies = _unread_axes(example, program, axes)
        found = {axis: sizes[copies.get(axis, axis)] for axis in (*axes, *copies)}, copies
        # Two axes of one input may be tied only by chance, so probe once more at other sizes.
        symbols = [(axis[0], sympy_expr(traced[axis])) for axis in axes]
        if len(set(symbols)) == len(symbols):
            return found
        if fallback:
            break
        fallback = found
    return fallback


def _probe_sizes(example: ExampleCall, given: Sizes, named: list[Axis]) -> Iterator[Sizes]:
    """Sizes to probe at, likeliest first: the example's, unless they are 1 or coincide."""
    tensors = [*example.examples.values()]

    def with_peers(sizes: Sizes) -> Sizes:
        """Gives the same sizes to the inputs that have the same shape in the example."""
        return {
            (j, axis): n
            for (i, axis), n in sizes.items()
            for j, x in enumerate(tensors)
            if x.shape == tensors[i].shape
        }

    ones = {axis: 2 for axis in named if given[axis] == 1}
    # A size of 1 that the model can broadcast stays 1, except in what accompanies token ids.
    ids = {axis: 2 for axis in ones if not tensors[axis[0]].is_floating_point()}
    distinct = {x: 2 * given[x] + x[1] if given[x] == 1 else given[x] * (2 + x[1]) for x in named}
    smaller = {x: max(given[x] - 1 - x[1], 2 + x[1]) for x in named}  # Within the model's limit.
    changes = [ones | with_peers(ids), *map(with_peers, (ones, distinct, smaller)), ones]
    yield from (given | x for i, x in enumerate(changes) if x not in changes[:i])
    others = [axis for axis, n in given.items() if n == 1 and ones and axis not in ones]
    for count in range(1, len(others) + 1):
        for axes in combinations(others, count):
            yield given | ones | dict.fromkeys(axes, 2)


def _unread_axes(
    example: ExampleCall, program: ExportedProgram, dynamic: Collection[Axis]
) -> dict[Axis, Axis]:
    """Nothing constrains an input that the model ignores, so it copies an input of equal shape."""
    shapes, copies = [x.shape for x in example.examples.values()], dict[Axis, Axis]()
    for j, node in enumerate(user_inputs(program)):
        for i, axis in () if node.users else sorted(dynamic):
            if shapes[i] == shapes[j] and (j, axis) not in dynamic:
                copies.setdefault((j, axis), (i, axis))
    return copies


def _trace(example: ExampleCall, sizes: Sizes, axes: Collection[Axis], dim: Any) -> ExportedProgram:
    """Traces on fresh tensors, since PyTorch would merge a tensor that is given twice."""
    tensors = tuple(
        x.new_empty([sizes[i, axis] for axis in range(x.ndim)])
        for i, x in enumerate(example.examples.values())
    )
    shapes = tuple({axis: dim for j, axis in axes if j == i} for i in range(len(tensors)))
    try:
        with warnings.catch_warnings(), torch.no_grad(), substituted_for_export():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own internals.
            program = torch.export.export(
                example, tensors, dynamic_shapes=(shapes,) if axes else None, strict=False
            )
    except (LumoraError, MemoryError):
        raise
    except Exception as error:
        raise explain(error, example.examples) from error
    hide_own_frames(program.graph_module)
    return program
