"""What the pipeline makes, and how a device loads it. A warm start reads it from the cache."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from lumora.compiler.backend import Backend, Launch
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.ir.plan import Plan
from lumora.graph import dtypes
from lumora.graph.index import Index
from lumora.graph.node import Graph, Node


class Executable(NamedTuple):
    """Plain data. It refers to the traced graph by positions, and holds none of its weights."""

    plan: Plan
    sources: list[str]  # One for each kernel.
    scratch_bytes: int  # For each worker.
    # For each slot after the outputs: its position in `arguments(graph)`, and a weight's layout.
    slots: Sequence[tuple[int, Panel | None]] = ()

    @classmethod
    def from_json(cls, fields: list[Any]) -> Executable:
        plan, sources, scratch_bytes, slots = fields
        slots = [(position, layout and Panel(*layout)) for position, layout in slots]
        return cls(Plan.from_json(plan), sources, scratch_bytes, slots)

    def layouts(self, graph: Graph) -> dict[Node, Panel | None]:
        """The inputs, states and weights in the order of their slots, each with its layout."""
        nodes = arguments(graph)
        return {nodes[position]: layout for position, layout in self.slots}

    def load(self, graph: Graph, backend: Backend, rehearse: bool) -> Launch:
        """Builds the kernels, packs the weights and allocates the arena."""
        layouts = self.layouts(graph)
        with ThreadPoolExecutor(1) as pool:  # The device's compiler runs while weights are packed.
            building = pool.submit(backend.build, self.sources)
            weights = backend.weights({x: layouts[x] for x in layouts if x.op == "weight"})
        binaries = building.result()
        zeros = getattr(backend, "zeros", None)
        states = {x: x.attr.on(backend.name, backend.hold, zeros) for x in graph.leaves("state")}
        arena = backend.empty((self.plan.arena_bytes,), dtypes.uint8)
        # Each call brings its own outputs and inputs.
        memory = [arena, *[None] * len(graph.outputs), *map({**weights, **states}.get, layouts)]
        return backend.load(self.plan, binaries, self.scratch_bytes, memory, rehearse=rehearse)


def arguments(graph: Graph) -> list[Node]:
    """What a launch is given memory for, after the arena and the outputs."""
    return [*graph.inputs, *(node for node in graph.nodes() if node.op in ("state", "weight"))]


def loop_lengths(graph: Graph) -> list[Index]:
    """What a launch is given after the graph's dynamic sizes."""
    loops = [node.attr for node in graph.leaves("scan")]
    return [length for loop in loops for length in (loop.length, *loop_lengths(loop.body))]
