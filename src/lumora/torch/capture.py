"""Captures a module or an `ExportedProgram` as ATen operations, with its call signature."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from lumora.errors import LumoraError
from lumora.torch.decompositions import corrected_kernels, decompositions
from lumora.torch.export_errors import MAX_REASON_CHARACTERS
from lumora.torch.guards import parse_guards
from lumora.torch.substitution import substituted_for_export


@dataclass(frozen=True)
class CapturedProgram:
    """A decomposed `program`, and how the user's arguments and results map to its flat ones.

    `inputs` and `outputs` are trees of flat positions, and an input may also be a `StaticArgument`.
    `size_guards` are the SymPy conditions that the program assumes of its sizes.
    """

    program: ExportedProgram
    inputs: dict[str, Any]
    outputs: Any
    size_guards: Sequence[Any]


class StaticArgument:
    """A non-tensor argument, whose value the export fixed. A file stores its `repr`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        return repr(self._value)


def user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    """The placeholders of the user's flat inputs, without those of parameters and buffers."""
    specs = program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def input_examples(program: ExportedProgram) -> list[Any]:
    """A fake tensor, or a static value, for each of the user's flat inputs."""
    return [node.meta.get("val") for node in user_inputs(program)]


def plain_container(context: Any, children: list[Any], is_list: bool) -> Any:
    """A pytree node as a `dict` if its `context` has a key for each child, or else a list or tuple.

    The context is the keys themselves, or a list that includes them, as a dataclass's does.
    """
    candidates = [context, *context] if isinstance(context, list) else [context]
    for keys in candidates:
        is_keys = isinstance(keys, list | tuple) and all(isinstance(k, str | int) for k in keys)
        if is_keys and len(keys) == len(children):
            return dict(zip(keys, children, strict=True))
    return children if is_list else tuple(children)


def by_name(inputs: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Merges `(args, kwargs)` into one dictionary, given the names of the positional parameters."""
    positional, keywords = inputs
    names = names or [f"input_{i}" for i in range(len(positional))]
    return dict(zip(names[: len(positional)], positional, strict=True)) | dict(keywords)


def unflatten(spec: Any, leaves: Iterator[Any]) -> Any:
    """Builds the tree that a PyTorch `TreeSpec` describes, from plain containers."""
    if spec.is_leaf():
        return next(leaves)
    children = [unflatten(child, leaves) for child in spec.children()]
    context = getattr(
        spec.context, "_fields", spec.context
    )  # A named tuple's context is its class.
    return plain_container(context, children, spec.type is list)


@contextmanager
def _short_errors() -> Iterator[None]:
    """Turns any failure of PyTorch's tracers, whose messages are very long, into a short one."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own internals.
            yield
    except (LumoraError, MemoryError):
        raise
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        line_count = 2 if "Constraints violated" in str(error) else 1  # The second names the size.
        reason = " ".join(lines[:line_count])[:MAX_REASON_CHARACTERS]
        raise LumoraError(f"PyTorch cannot export this model: {reason or repr(error)}") from error


def from_program(program: ExportedProgram) -> CapturedProgram:
    signature: Any = program.module_call_graph[0].signature
    with _short_errors(), corrected_kernels():
        decomposed = program.run_decompositions(decompositions())
    given = input_examples(decomposed)
    if any(isinstance(x, torch.SymInt) for x in given):
        raise LumoraError("Lumora cannot export a dynamic integer argument: pass it as a tensor")
    leaves = (i if torch.is_tensor(x) else StaticArgument(x) for i, x in enumerate(given))
    inputs = by_name(unflatten(signature.in_spec, leaves), signature.forward_arg_names)
    guards = parse_guards(getattr(program, "_guards_code", []), inputs, given)
    return CapturedProgram(decomposed, inputs, unflatten(signature.out_spec, count()), guards)


def export_module(
    module: torch.nn.Module, call: tuple[Any, Any], dynamic_axes: Any
) -> CapturedProgram:
    """`call` is `(args, kwargs)`. `dynamic_axes` lists some axes for each of its leaves."""
    shapes: Any = torch.export.ShapesCollection()
    for x, axes in zip(pytree.tree_leaves(call), dynamic_axes, strict=True):
        if axes:
            shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with _short_errors(), substituted_for_export():
        program = torch.export.export(module, *call, dynamic_shapes=shapes, strict=False)
    return from_program(program)
