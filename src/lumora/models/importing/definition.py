"""An imported architecture: a weightless graph with placeholders for the library's operations."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import lumora as lm
from lumora import formats
from lumora.errors import LumoraError
from lumora.graph import Graph, Node, high, rebuild, require, resize, walk
from lumora.models.checkpoints.settings import Settings

PROGRAM = "definition"  # Its name among the programs, and among the settings, of a `.lumora` file.
# The operands of each kind of operation. An attention's `extras` follow these.
OPERANDS = {
    "weight": (),
    "embedding": ("ids",),
    "linear": ("x",),
    "experts": ("x", "experts"),
    "attention": ("q", "k", "v"),
    "cross_attention": ("q", "k", "v"),
    "encoder_attention": ("q", "k", "v"),
}


class NotImportableError(LumoraError):
    """The model does something that the import cannot reproduce. The message says what."""


class LibraryOp(NamedTuple):
    """An operation that the library supplies. Its result is an input of the graph."""

    kind: str
    result: Node
    operands: dict[str, Node]
    settings: Settings

    @property
    def weight(self) -> str:
        return str(self.settings.get("weight"))


@dataclass(frozen=True, eq=False)
class Definition:
    """The graph takes the model's inputs, and then the result of each of `ops`.

    It gives the model's output, and then the operands of each. `settings` has the names of the
    `inputs`, the `ops`, and the shape of each of the `weights`.
    """

    graph: Graph
    settings: Settings

    @classmethod
    def read(cls, archive: "formats.Archive") -> "Definition":
        """The file is untrusted. `Replay` checks the shape of each operation's result."""
        graph = archive.programs[PROGRAM][1][0].graph
        found = cls(graph, Settings(archive.path, archive.settings).section(PROGRAM))
        try:
            is_valid = all(
                x.kind.endswith("attention") or x.weight in found.shapes for x in found.ops
            )
        except (AttributeError, LookupError, StopIteration, TypeError, ValueError):
            is_valid = False
        is_valid = is_valid and not graph.updates and not graph.data_sizes
        found.settings.expect(is_valid, "ops", "those of the file's graph")
        return found

    @property
    def output(self) -> Node:
        return self.graph.outputs[0]

    @cached_property
    def inputs(self) -> dict[str, Node]:
        names = self.settings.get("inputs")
        return dict(zip(names, self.graph.inputs[: len(names)], strict=True))

    @cached_property
    def ops(self) -> list[LibraryOp]:
        """The operations that the output needs, in the order in which the model ran them."""
        ops, outputs = [], iter(self.graph.outputs[1:])
        results = self.graph.inputs[len(self.inputs) :]
        for fields, result in zip(self.settings.get("ops"), results, strict=True):
            names = *OPERANDS[fields["kind"]], *fields.get("extras", ())
            operands = {name: next(outputs) for name in names}
            settings = Settings(self.settings.path, fields)
            ops.append(LibraryOp(fields["kind"], result, operands, settings))
        needed = set(walk([self.output]))
        for op in reversed(ops):
            if op.result in needed:
                needed.update(walk(op.operands.values(), stop=needed.__contains__))
        return [op for op in ops if op.result in needed]

    @cached_property
    def op_of(self) -> dict[Node, LibraryOp]:
        return {op.result: op for op in self.ops}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that is read. A layer's experts are stacked in one matrix."""
        used, listed = {op.weight for op in self.ops}, self.settings.section("weights").values
        return {name: tuple(map(int, shape)) for name, shape in listed.items() if name in used}

    def of_kind(self, kind: str) -> list[LibraryOp]:
        return [op for op in self.ops if op.kind == kind]

    def ops_under(self, node: Node) -> list[LibraryOp]:
        """The operations whose results `node` reads, without another operation in between."""
        return [self.op_of[x] for x in walk([node]) if x in self.op_of]

    def for_shapes(self, shapes: dict[str, tuple[Any, ...]]) -> "Definition":
        """A copy, with its dynamic sizes changed so that these inputs have these shapes."""
        pairs = (zip(self.inputs[name].shape, shape, strict=True) for name, shape in shapes.items())
        sizes = {old: new for each in pairs for old, new in each if not isinstance(old, int)}
        return replace(self, graph=resize(self.graph, sizes))

    def exportable(self) -> "formats.Exportable":
        """The graph, as `formats.save` takes it."""
        graph = self.graph

        def definition(inputs: list[lm.Tensor]) -> list[lm.Tensor]:
            for margin, message in graph.conditions:
                require(margin, message)
            given = dict(zip(graph.inputs, (x.node for x in inputs), strict=True))
            return [*map(lm.Tensor, rebuild(graph.outputs, given))]

        def axes(x: Node) -> dict[int, lm.Dim]:
            sizes = ((i, n) for i, n in enumerate(x.shape) if not isinstance(n, int))
            return {i: lm.Dim(str(n), max=high(n), buckets=()) for i, n in sizes}

        dynamic = {"inputs": [*map(axes, graph.inputs)]}
        example = [_example_input(x) for x in graph.inputs]
        return formats.Exportable(
            lm.compile(definition, dynamic=dynamic, device="reference"), [example]
        )


def _example_input(x: Node) -> Any:
    """Zeros of the input's largest shape. They are broadcast, and so take no memory."""
    return np.broadcast_to(np.zeros((), x.dtype), tuple(map(high, x.shape)))
