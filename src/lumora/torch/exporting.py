"""A `torch.export` program, a module or a `.pt2` file, as a function for a `.lumora` file."""

import operator
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

import lumora as lm
from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.formats import Exportable, SourceLines, checked_dims
from lumora.graph import make, trees
from lumora.torch import pt2
from lumora.torch.aten import is_random, name_of
from lumora.torch.captured import Captured, from_module, from_program, user_inputs
from lumora.torch.open_sizes import OpenSizes
from lumora.torch.program import listed, obstacles_among
from lumora.torch.symbols import expression, is_computable
from lumora.torch.tensors import DTYPES
from lumora.torch.translation import Translation

_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION")
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"


def torch_program(
    source: Any, dims: Any, batch: str | None, call: tuple[Any, Any] = ((), {}), **options: Any
) -> Exportable:
    """`call` is a module's example `(args, kwargs)`. `options` are those of `lm.compile`."""
    dims = checked_dims(dims, batch)
    if isinstance(source, torch.nn.Module):
        captured = from_module(source, call, batch, dims)
    elif any(call):
        raise LumoraError("an exported program has its own example: leave the arguments out")
    else:
        captured = pt2.read(source) if isinstance(source, Path) else from_program(source)
    sizes, inputs = OpenSizes(captured, dims, batch), user_inputs(captured.program)
    function = _Function(captured, sizes)

    def blank(i: Any) -> Any:
        if not isinstance(i, int):
            return i
        return np.broadcast_to(np.zeros((), _dtype(inputs[i].meta["val"])), sizes.example(i))

    def marks(i: Any) -> dict[int, lm.Dim]:
        labels = enumerate(sizes.shapes.get(i, ()))
        return {axis: sizes.dims[label] for axis, label in labels if label in sizes.dims}

    dynamic = {"given": _mapped(marks, captured.inputs)}
    compiled = lm.compile(lambda **given: function(given), dynamic=dynamic, **options)
    example = _mapped(blank, captured.inputs)
    return Exportable(compiled, (), sizes.batch, kwargs=example, is_imported=True)


class _Function:
    """Parameters are weights, and the buffers that the program changes are states."""

    def __init__(self, captured: Captured, sizes: OpenSizes) -> None:
        self._captured, self._sizes, program = captured, sizes, captured.program
        self._nodes = _operations(program.graph)
        signature, held = program.graph_signature, program.state_dict | program.constants
        results = program.graph.output_node().args[0]
        self._results, changes = [], {}
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                self._results.append(result)
            elif spec.kind.name in _MUTATIONS:
                changes[spec.target] = result
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                raise LumoraError(f"the model writes to its input {spec.target!r}: clone it first")
        self._constants: dict[Node, Any] = {
            x: operator.attrgetter(str(x.target))(program.graph_module)
            for x in program.graph.find_nodes(op="get_attr")
        }
        self._states: dict[Node, tuple[lm.State, Any]] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind is InputKind.TOKEN:
                self._constants[node] = torch.zeros(0)
            elif spec.kind is not InputKind.USER_INPUT and spec.target in changes:
                self._states[node] = lm.State(_on_host(held[spec.target])), changes[spec.target]
            elif spec.kind is not InputKind.USER_INPUT and node.users:
                self._constants[node] = _on_host(held[spec.target])
        self._weights = _weights(self._constants)

    def __call__(self, given: Mapping[str, Any]) -> Any:
        captured, inputs = self._captured, user_inputs(self._captured.program)
        pairs = zip(trees.flatten(captured.inputs)[0], trees.flatten(given)[0], strict=True)
        tensors = {i: x for i, x in pairs if isinstance(i, int)}
        sizes = self._sizes.bind({i: x.shape for i, x in tensors.items()})
        translation = Translation(sizes, self._constants, seed=None)
        translation.values |= self._weights
        translation.values |= {node: state.value for node, (state, _) in self._states.items()}
        for i, x in tensors.items():
            translation.define(inputs[i], x)
        lines = SourceLines()
        for node in self._nodes:
            self._translate(node, translation)
            if self._sizes.batch:  # If its rows meet, the refusal says where.
                lines.attribute(translation.values.get(node), _source_line(node))
        for state, new in self._states.values():
            state.value = translation.look_up(new)
        results = [translation.look_up(x) if isinstance(x, Node) else x for x in self._results]
        if translation.checks:
            results = _asserted(results, translation.checks)
        return _mapped(results.__getitem__, captured.outputs)

    def _translate(self, node: Node, translation: Translation) -> None:
        claim: Any = node.args[0] if name_of(node) == "aten._assert_scalar.default" else None
        if isinstance(claim, Node) and is_computable(claim):
            self._sizes.demand(expression(claim.meta["val"]), translation.sizes)
            return
        try:
            translation.translate(node)
        except DTypeError:
            raise
        except (ShapeError, TypeError) as error:
            problem = f"{listed({node: name_of(node)})} cannot take these open sizes"
            raise ShapeError(f"{problem} ({error}): fix them, or give other bounds") from error


def _operations(graph: torch.fx.Graph) -> list[Node]:
    graph.eliminate_dead_code()
    nodes = [x for x in graph.nodes if x.op == "call_function" and not is_computable(x)]
    if obstacles := obstacles_among(nodes):
        raise LumoraError(f"Lumora cannot export {listed(obstacles)}: write it another way")
    if random := {node: name_of(node) for node in nodes if is_random(node)}:
        way = "call model.eval() before the export, or pass the noise in"
        raise LumoraError(f"the model draws random numbers in {listed(random)}: {way}")
    return nodes


def _source_line(node: Node) -> str:
    """The innermost line outside PyTorch itself, or else the operation's name."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    own = [(path, line) for path, line in frames if not path.startswith(_TORCH_FOLDER)]
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else name_of(node)


def _weights(constants: Mapping[Node, Any]) -> dict[Node, lm.Tensor]:
    """One weight for all the uses of a tensor, and for tensors that are tied."""
    made: dict[Any, lm.Tensor] = {}
    return {
        node: made.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype), lm.asarray(x))
        for node, x in constants.items()
        if x.numel() > 1
    }


def _asserted(results: list[Any], checks: list[tuple[str, lm.Tensor]]) -> list[Any]:
    """A graph can fail in one way only, so a claim that does not hold becomes a bad index."""
    failures = sum(lm.astype(~lm.all(claim), lm.int32) for _, claim in checks)
    table, index = lm.asarray(np.array([True, True])), lm.asarray(2 * failures)
    # The error quotes the node's line. A file keeps one that is short, plain and ends in a number.
    messages = " or ".join(dict.fromkeys(message for message, _ in checks))
    causes = re.sub(r"[^\w.<>-]+", " ", messages)[:80]
    line = f"{causes} at {index.node.line}"
    holds = lm.Tensor(make("gather", (table.node, index.node), lm.bool, (), line=line))
    return [lm.where(holds, x, lm.zeros_like(x)) if hasattr(x, "node") else x for x in results]


def _on_host(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.is_meta:
        raise LumoraError("the model holds something that is no tensor, or one without values")
    _dtype(x)
    return x.detach().cpu()


def _dtype(x: torch.Tensor) -> Any:
    if x.dtype not in DTYPES:
        raise DTypeError(f"Lumora cannot export a tensor of {x.dtype}: cast it")
    return DTYPES[x.dtype]


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    leaves, structure = trees.flatten(nest)
    return trees.unflatten(structure, map(function, leaves))
