"""A program or a module, reduced to the operations of the table, with how it is called."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from lumora.errors import LumoraError
from lumora.formats import batch_name, size_place
from lumora.graph import trees
from lumora.torch.dynamo import decompositions
from lumora.torch.guards import conditions


@dataclass(frozen=True)
class Captured:
    """`inputs` and `outputs` are nests of positions among the user's flat inputs and outputs.

    An input may also be a `Setting`. `conditions` are SymPy's, on the sizes.
    """

    program: ExportedProgram
    inputs: dict[str, Any]
    outputs: Any
    conditions: Sequence[Any]


class Setting:
    """An argument that is no tensor, and that the export fixed. A file keeps its `repr`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        return repr(self._value)


def user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    specs = program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def examples(program: ExportedProgram) -> list[Any]:
    """The user's flat inputs, whose sizes may be symbols."""
    return [node.meta.get("val") for node in user_inputs(program)]


def container(context: Any, children: list[Any], is_list: bool) -> Any:
    """One of PyTorch's containers as a plain one. Whatever has names for its parts is a `dict`."""
    for keys in (context, *(context if isinstance(context, list) else ())):
        is_keys = isinstance(keys, list | tuple) and all(isinstance(k, str | int) for k in keys)
        if is_keys and len(keys) == len(children):
            return dict(zip(keys, children, strict=True))
    return children if is_list else tuple(children)


def arguments(inputs: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Positional and keyword arguments, all by name."""
    positional, keywords = inputs
    names = names or [f"input_{i}" for i in range(len(positional))]
    return dict(zip(names[: len(positional)], positional, strict=True)) | dict(keywords)


def leaf_names(tree: Any, prefix: str = "") -> list[str]:
    """For each leaf, the keys that lead to it, as in `pair.0`."""
    if (parts := trees.children(tree)) is None:
        return [prefix]
    keyed = [(f"{prefix}.{key}" if prefix else str(key), part) for key, part in parts.items()]
    return [name for key, part in keyed for name in leaf_names(part, key)]


def _plain(spec: Any, positions: Iterator[Any]) -> Any:
    if spec.is_leaf():
        return next(positions)
    children = [_plain(child, positions) for child in spec.children()]
    return container(getattr(spec.context, "_fields", spec.context), children, spec.type is list)


@contextmanager
def _tracing() -> Iterator[None]:
    """PyTorch's tracers fail in many ways, and at great length."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", FutureWarning)  # About its own use of itself.
            yield
    except (LumoraError, MemoryError):
        raise
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = " ".join(lines[: 2 if "Constraints violated" in str(error) else 1])[:500]
        raise LumoraError(f"PyTorch cannot export this model: {reason or repr(error)}") from error


def from_program(program: ExportedProgram) -> Captured:
    signature: Any = program.module_call_graph[0].signature
    with _tracing():
        decomposed = program.run_decompositions(decompositions())
    given = examples(decomposed)
    if any(isinstance(x, torch.SymInt) for x in given):
        raise LumoraError("Lumora cannot export a dynamic integer argument: pass it as a tensor")
    leaves = (i if torch.is_tensor(x) else Setting(x) for i, x in enumerate(given))
    inputs = arguments(_plain(signature.in_spec, leaves), signature.forward_arg_names)
    assumed = conditions(getattr(program, "_guards_code", []), inputs, given)
    return Captured(decomposed, inputs, _plain(signature.out_spec, count()), assumed)


def traced(module: torch.nn.Module, call: tuple[Any, Any], open_axes: Any) -> Captured:
    """`call` is `(args, kwargs)`. `open_axes` has the axes that may change, for each leaf."""
    shapes: Any = torch.export.ShapesCollection()
    for x, axes in zip(pytree.tree_leaves(call), open_axes, strict=True):
        if axes:
            shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with _tracing():
        program = torch.export.export(module, *call, dynamic_shapes=shapes, strict=False)
    return from_program(program)


def from_module(
    module: torch.nn.Module, call: tuple[Any, Any], batch: str | None, dims: Mapping[str, Any]
) -> Captured:
    """The module in evaluation mode. Its open sizes are the batch and those that `dims` places."""
    leaves, spec = pytree.tree_flatten(call)
    names = leaf_names(arguments(_plain(spec, count()), _parameter_names(module, *call)))
    leaves = [torch.as_tensor(x) if hasattr(x, "__array__") else x for x in leaves]
    ranks = {name: x.ndim for name, x in zip(names, leaves, strict=True) if torch.is_tensor(x)}
    open_axes: dict[str, set[int]] = {name: set() for name in names}
    keys = [key for key in dims if batch is None or key != batch_name(batch)]
    if batch is not None and size_place(batch):
        keys.append(batch)
    elif batch is not None:
        keys += [f"{name}:0" for name, rank in ranks.items() if rank]
    for key in keys:
        name, axis = size_place(key) or ("", 0)
        if axis >= ranks.get(name, 0):
            known = ", ".join(f"{name} ({rank} axes)" for name, rank in ranks.items())
            raise LumoraError(f"the size {key!r} is not INPUT:AXIS, for one of the inputs {known}")
        open_axes[name].add(axis)
    blanks = [_example(x, open_axes[name]) for name, x in zip(names, leaves, strict=True)]
    modes = {part: part.training for part in module.modules()}
    try:
        return traced(module.eval(), pytree.tree_unflatten(blanks, spec), open_axes.values())
    finally:
        for part, is_training in modes.items():
            part.training = is_training


def _parameter_names(module: torch.nn.Module, args: Any, kwargs: Any) -> list[str]:
    """As `torch.export` names them."""
    signature, names = inspect.signature(module.forward), []
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        problem = f"export needs example arguments for {type(module).__name__}.forward{signature}"
        raise LumoraError(f"{problem}: {error}") from None
    for name, value in signature.bind_partial(*args).arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{i}" for i in range(len(value))] if is_rest else [name]
    return names


def _example(x: Any, open_axes: set[int]) -> Any:
    """PyTorch would fix a size whose example is 1, and merge a tensor that is given twice."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.new_empty([max(n, 2) if axis in open_axes else n for axis, n in enumerate(x.shape)])
