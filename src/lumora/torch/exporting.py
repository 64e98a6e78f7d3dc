"""Prepares a module, an `ExportedProgram` or a `.pt2` file for `lumora.export`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

import lumora as lm
from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.formats import Exportable, SourceLines, checked_dims, seed_name
from lumora.graph import make, trees
from lumora.torch import pt2, translation
from lumora.torch.aten.table import is_random, op_name
from lumora.torch.capture import CapturedProgram, from_program, user_inputs
from lumora.torch.dynamic_sizes import DynamicSizes
from lumora.torch.size_relations import with_implied_bounds, with_index_ties
from lumora.torch.symbols import is_size_expr, sympy_expr, tensor_operations
from lumora.torch.tensors import DTYPES
from lumora.torch.tracing import from_module
from lumora.torch.translation import FxTranslator, describe_unsupported
from lumora.train import map_tree, named_leaves


def to_exportable(
    source: Any,
    dims: Any = None,
    batch: str | None = None,
    call: tuple[Any, Any] = ((), {}),
    **options: Any,
) -> Exportable:
    """`source` as the `Exportable` that `lumora.export` writes, with the same `dims` and `batch`.

    It is a module, an `ExportedProgram` or the `Path` of a `.pt2` file. `call` is a module's
    example `(args, kwargs)`. `options` are those of `lm.compile`.
    """
    dims = checked_dims(dims, batch)
    if isinstance(source, torch.nn.Module):
        captured = from_module(source, call, batch, dims)
    elif any(call):
        raise LumoraError("an exported program has its own example: leave the arguments out")
    else:
        captured = pt2.read(source) if isinstance(source, Path) else from_program(source)
    captured = with_index_ties(captured, dims, batch)
    dims = with_implied_bounds(captured, dims, batch)
    sizes, inputs = DynamicSizes(captured, dims, batch), user_inputs(captured.program)
    function = _ExportedFunction(captured, sizes)

    def placeholder(position: Any) -> Any:
        if not isinstance(position, int):  # It is a static argument.
            return position
        dtype = _dtype(inputs[position].meta["val"])
        return np.broadcast_to(np.zeros((), dtype), sizes.example_shape(position))

    def dynamic_axes(position: Any) -> dict[int, lm.Dim]:
        labels = enumerate(sizes.shapes.get(position, ()))
        return {axis: sizes.dims[label] for axis, label in labels if label in sizes.dims}

    dynamic = {"given": map_tree(dynamic_axes, captured.inputs)}
    compiled = lm.compile(lambda **given: function(given), dynamic=dynamic, **options)
    example = map_tree(placeholder, captured.inputs)
    if function.seed:
        example[function.seed] = np.zeros((), np.int64)
    return Exportable(
        compiled, (), sizes.batch, kwargs=example, is_imported=True, seed=function.seed
    )


class _ExportedFunction:
    """A captured program as a function to trace. The buffers that it mutates become `State`s."""

    def __init__(self, captured: CapturedProgram, sizes: DynamicSizes) -> None:
        self._captured, self._sizes, program = captured, sizes, captured.program
        self._nodes = _exportable_operations(program.graph)
        self.seed = seed_name(captured.inputs) if any(map(is_random, self._nodes)) else None
        signature, tensors = program.graph_signature, program.state_dict | program.constants
        results = program.graph.output_node().args[0]
        self._results, updates = [], {}
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                self._results.append(result)
            elif spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
                updates[spec.target] = result
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                position = [x.name for x in user_inputs(program)].index(str(spec.target))
                name = next(k for k, i in named_leaves(captured.inputs).items() if i == position)
                raise LumoraError(f"the model writes to its input {name!r}: clone it first")
        self._constants = translation.graph_constants(program.graph_module)
        self._states: dict[Node, tuple[lm.State, Any]] = {}  # With the node that updates each.
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind is InputKind.TOKEN:  # It only orders side effects.
                self._constants[node] = torch.zeros(0)
            elif spec.kind is not InputKind.USER_INPUT and spec.target in updates:
                self._states[node] = lm.State(_to_cpu(tensors[spec.target])), updates[spec.target]
            elif spec.kind is not InputKind.USER_INPUT and node.users:
                self._constants[node] = _to_cpu(tensors[spec.target])
        self._weights = _shared_weights(self._constants)

    def __call__(self, given: dict[str, Any]) -> Any:
        seed = given.pop(self.seed) if self.seed else None
        captured, inputs = self._captured, user_inputs(self._captured.program)
        pairs = zip(trees.flatten(captured.inputs)[0], trees.flatten(given)[0], strict=True)
        tensors = {position: x for position, x in pairs if isinstance(position, int)}
        sizes = self._sizes.bind({position: x.shape for position, x in tensors.items()})
        translator = FxTranslator(sizes, self._constants, seed)
        translator.values |= self._weights
        translator.values |= {node: state.value for node, (state, _) in self._states.items()}
        for position, x in tensors.items():
            translator.define(inputs[position], x)
        lines = SourceLines()
        for node in self._nodes:
            self._translate(node, translator)
            if self._sizes.batch:  # If the model mixes the rows of a batch, the error says where.
                lines.attribute(
                    translator.values.get(node), translation.source_line(node) or op_name(node)
                )
        for state, update in self._states.values():
            state.value = translator.look_up(update)
        results = [translator.look_up(x) if isinstance(x, Node) else x for x in self._results]
        if translator.checks:
            results = _with_checks(results, translator.checks)
        return map_tree(results.__getitem__, captured.outputs)

    def _translate(self, node: Node, translator: FxTranslator) -> None:
        """An assertion about sizes becomes a guard of the program, and not an operation in it."""
        condition = node.args[0] if op_name(node) == "aten._assert_scalar.default" else None
        if isinstance(condition, Node) and is_size_expr(condition):
            self._sizes.add_guard(sympy_expr(condition.meta["val"]), translator.sizes)
            return
        try:
            translator.translate(node)
        except DTypeError:
            raise
        except (ShapeError, TypeError) as error:
            operation = describe_unsupported({node: op_name(node)})
            problem = f"{operation} cannot take these dynamic sizes ({error})"
            raise ShapeError(f"{problem}: make them static, or give other bounds") from error


def _exportable_operations(graph: torch.fx.Graph) -> list[Node]:
    graph.eliminate_dead_code()
    nodes = tensor_operations(graph.nodes)
    if unsupported := describe_unsupported(translation.find_unsupported(nodes)):
        raise LumoraError(f"Lumora cannot export {unsupported}: write it another way")
    return nodes


def _shared_weights(constants: Mapping[Node, Any]) -> dict[Node, lm.Tensor]:
    """One weight for each tensor, shared by tied ones. A scalar is left to become a constant."""
    weights: dict[Any, lm.Tensor] = {}
    return {
        node: weights.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype), lm.asarray(x))
        for node, x in constants.items()
        if x.numel() > 1
    }


def _with_checks(results: list[Any], checks: list[tuple[str, lm.Tensor]]) -> list[Any]:
    """Makes the results depend on a gather that is out of range if any check fails.

    A bad index is the only way in which an exported program can fail.
    """
    failures = sum(lm.astype(~lm.all(condition), lm.int32) for _, condition in checks)
    table, index = lm.asarray(np.array([True, True])), lm.asarray(2 * failures)
    # The error quotes the gather's source line, so the messages go there. A file keeps a line only
    # if it is short, plain and ends in a number.
    messages = " or ".join(dict.fromkeys(message for message, _ in checks))
    causes = re.sub(r"[^\w.<>-]+", " ", messages)[:80]
    line = f"{causes} at {index.node.line}"
    passed = lm.Tensor(make("gather", (table.node, index.node), lm.bool, (), line=line))
    return [lm.where(passed, x, lm.zeros_like(x)) if hasattr(x, "node") else x for x in results]


def _to_cpu(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.is_meta:
        raise LumoraError("cannot export a model that holds a meta tensor or a custom object")
    _dtype(x)
    return x.detach().cpu()


def _dtype(x: torch.Tensor) -> Any:
    if x.dtype not in DTYPES:
        raise DTypeError(f"Lumora cannot export a tensor of {x.dtype}: cast it")
    return DTYPES[x.dtype]
