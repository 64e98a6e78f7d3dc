"""Lowers scans to loops. That leaves basic blocks of straight-line code, each fused by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from lumora.graph import index as ix
from lumora.graph import primitives
from lumora.graph.index import Var
from lumora.graph.node import SNAPSHOT, Graph, Node, make, walk
from lumora.graph.rewriting import rebuild


@dataclass(frozen=True, eq=False)
class BasicBlock:
    """The main program or a loop's body."""

    results: list[Node]
    nodes: list[Node]  # Each after its operands.
    loops: dict[Node, LoweredScan]
    checks: Sequence[Node] = ()  # They are computed, though nothing reads them.

    @property
    def snapshots(self) -> list[Node]:
        """The gathers that save what a scatter overwrites: a failed call restores it."""
        return [node for node in self.nodes if node.op == "gather" and node.attr == SNAPSHOT]

    def with_bodies(self) -> Iterator[BasicBlock]:
        yield self
        for loop in self.loops.values():
            yield from loop.body.with_bodies()


class LoweredScan(NamedTuple):
    """A loop whose body's results are the next values of its `carried` placeholders."""

    counter: Var
    carried: list[Node]  # The scan's carries, then its stacked results.
    invariants: dict[Node, Node]  # For each value from outside that the body reads, that value.
    body: BasicBlock


def lower_scans(graph: Graph) -> BasicBlock:
    """The main block. Its results are the graph's outputs, then the new values of its states."""
    return _block([*graph.outputs, *(new for _, new in graph.updates)], count(1), graph.checks)


def _block(
    results: Sequence[Node], loop_numbers: Iterator[int], checks: Sequence[Node] = ()
) -> BasicBlock:
    # Row-major memory is the same whatever its shape, so a final reshape needs no kernel.
    results = [node.inputs[0] if node.op == "reshape" else node for node in results]
    nodes = walk([*results, *checks])
    loops = {x: _lower(x, loop_numbers) for x in nodes if x.op == "scan"}
    return BasicBlock(results, nodes, loops, checks)


def _lower(scan: Node, loop_numbers: Iterator[int]) -> LoweredScan:
    """Each iteration slices its row out of each sequence, and scatters one into each stack."""
    loop, body = scan.attr, scan.attr.body
    # The counter's name is a part of the keys in stored tuning records.
    counter = Var(f"turn{next(loop_numbers)}", 0, max(ix.high(loop.length) - 1, 0))
    row = loop.length - 1 - counter.index if loop.reverse else counter.index

    carried = [primitives.placeholder(x.dtype, x.shape) for x in scan.inputs[: loop.carries]]
    invariants, inputs = dict[Node, Node](), list(carried)
    for i, outer in enumerate(scan.inputs[loop.carries :]):
        # A weight stays itself, so that the body's kernels can choose its layout.
        inner = outer if outer.op == "weight" else primitives.placeholder(outer.dtype, outer.shape)
        invariants[inner] = outer
        if i < loop.sequences:
            row_shape = outer.shape[1:]
            where = (row, *[0] * len(row_shape)), (1,) * len(outer.shape)
            inner = make("slice", (inner,), outer.dtype, (1, *row_shape), where, outer.line)
            inner = make("reshape", (inner,), outer.dtype, row_shape, None, outer.line)
        inputs.append(inner)

    outputs = rebuild(body.outputs, dict(zip(body.inputs, inputs, strict=True)))
    results, position = (
        [*outputs[: loop.carries]],
        primitives.reshape(primitives.arange(1, row), ()),
    )
    for y in outputs[loop.carries :]:
        stack = primitives.placeholder(y.dtype, (loop.length, *y.shape))
        carried.append(stack)
        results.append(make("scatter", (stack, y, position), y.dtype, stack.shape, "set", y.line))
    return LoweredScan(counter, carried, invariants, _block(results, loop_numbers))
