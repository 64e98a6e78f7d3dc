"""Bufferisation: gives each value its storage, and writes in place wherever that is safe.

Graphs never change a value, but a scatter into a KV cache must not copy the cache. So a result
takes the storage of a value that is dead by then, and only otherwise is a copy added.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lumora.compiler.executable import arguments
from lumora.compiler.fusion.dataflow import Dataflow
from lumora.compiler.fusion.regions import Layouts, build_copy
from lumora.compiler.fusion.scans import BasicBlock, LoweredScan
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.tiles import accessed_axes, loads
from lumora.compiler.planning.ordering import nbytes_of
from lumora.compiler.planning.steps import KernelCall, LoopCall, Step, Storage, kernel_calls
from lumora.graph.node import Graph, Node


def bufferise(
    graph: Graph, main: BasicBlock, dataflows: Mapping[BasicBlock, Dataflow], layouts: Layouts
) -> list[Step]:
    """Slot 0 is the arena. The graph's outputs follow, and then its `arguments`."""
    outputs = [Storage(nbytes_of(node), slot) for slot, node in enumerate(graph.outputs, 1)]
    updated = [state for state, _ in graph.updates]
    storage = {
        node: Storage(nbytes_of(node), slot, is_writable=node in updated)
        for slot, node in enumerate(arguments(graph), 1 + len(outputs))
    }
    states = [storage[state] for state in updated]
    return _Bufferiser(dataflows, layouts, storage).block(main, outputs, states)


@dataclass
class _Bufferiser:
    dataflows: Mapping[BasicBlock, Dataflow]
    layouts: Layouts
    storage: dict[Node, Storage]  # Where each value of one block is.

    def block(
        self, block: BasicBlock, outputs: list[Storage], updated: list[Storage]
    ) -> list[Step]:
        """Steps that leave the block's results in `outputs` and `updated`, which it also reads."""
        groups, predecessors = self.dataflows[block]
        last_reader = {x: node for node, operands in predecessors.items() for x in operands}
        steps: list[Step] = []
        starts: list[KernelCall] = []
        carried: dict[Node, list[Storage]] = {}
        for node in predecessors:
            if node.op == "scan":
                loop, initial_copies = self.loop(node, block.loops[node])
                carried[node] = loop.carried
                steps += [*initial_copies, loop]
                starts += initial_copies
            elif node.op == "result":
                self.storage[node] = carried[node.inputs[0]][node.attr]
            elif group := groups.get(node):
                self.storage |= {x: Storage(nbytes_of(x)) for x in (node, *group.siblings)}
                if node.op == "scatter":
                    base = node.inputs[0]
                    is_live = last_reader[base] is not node or base in block.results + group.nodes
                    if self.storage[base].is_writable and not is_live:
                        self.storage[node] = self.storage[base]
                    else:
                        steps.append(self.copy(base, self.storage[base], self.storage[node]))
                storage = [self.storage[x] for x in group.nodes]
                steps.append(KernelCall(group.region, storage, group.nodes, group.lines))
        steps += self.place_results(block.results, outputs + updated, updated, steps)
        # A carry that ends up in the state that it began from needs no first value.
        return [
            step
            for step in steps
            if not any(step is x and x.storage[0].actual is x.storage[1].actual for x in starts)
        ]

    def loop(self, scan: Node, lowered: LoweredScan) -> tuple[LoopCall, list[KernelCall]]:
        """The loop, and the copies that give its carries their first values."""
        carried = [Storage(nbytes_of(node)) for node in lowered.carried]
        initial = zip(scan.inputs[: scan.attr.carries], carried, strict=False)
        copies = [self.copy(node, self.storage[node], carry) for node, carry in initial]
        inside = dict(zip(lowered.carried, carried, strict=True))
        for inner, outer in lowered.invariants.items():
            inside[inner] = Storage(0, is_writable=False, alias_of=self.storage[outer])
        body = _Bufferiser(self.dataflows, self.layouts, inside).block(lowered.body, [], carried)
        condition = carried[0] if scan.attr.ends_early else None
        return LoopCall(lowered.counter, scan.attr.length, body, carried, condition), copies

    def place_results(
        self, results: list[Node], targets: list[Storage], updated: list[Storage], steps: list[Step]
    ) -> list[KernelCall]:
        """Aliases each result to its target if that is safe. Gives the copies for the rest."""
        first_write, last_use = _first_writes_and_last_uses(steps)
        last_use.update({self.storage[node]: len(steps) for node in results})
        reads, overwrites = [], []  # The old value of anything updated is read before it changes.
        for node, target in zip(results, targets, strict=True):
            source = self.storage[node]
            if source is target:
                continue
            can_move = source.slot is None and source.alias_of is None and source not in updated
            written, read = first_write.get(source, -1), last_use.get(target, -1)
            is_last_reader = can_move and 0 <= written == read
            is_in_place = is_last_reader and _may_overwrite(steps[written], source, target)
            if is_in_place or (can_move and written > read):
                source.alias_of = target
            elif target not in updated:
                reads.append(self.copy(node, source, target))
            elif source not in updated:
                overwrites.append(self.copy(node, source, target))
            else:  # As in a swap.
                saved = Storage(nbytes_of(node))
                reads.append(self.copy(node, source, saved))
                overwrites.append(self.copy(node, saved, target))
        return reads + overwrites

    def copy(self, node: Node, source: Storage, target: Storage) -> KernelCall:
        group = build_copy(node, self.layouts)
        return KernelCall(group.region, [target, source], group.nodes, group.lines)


def _first_writes_and_last_uses(steps: list[Step]) -> tuple[dict[Storage, int], dict[Storage, int]]:
    """For each storage, the index of the step that first writes it, and that last uses it."""
    first_write, last_use = dict[Storage, int](), dict[Storage, int]()
    for i, step in enumerate(steps):
        for call, _ in kernel_calls([step]):
            for position in call.written:
                first_write.setdefault(call.storage[position].actual, i)
            last_use.update({storage.actual: i for storage in call.storage})
    return first_write, last_use


def _may_overwrite(step: Step, result: Storage, operand: Storage) -> bool:
    """Whether only that result reads `operand`, and only at the element that it is writing."""
    if not isinstance(step, KernelCall) or step.region.serial:
        return False
    region, actual = step.region, [storage.actual for storage in step.storage]
    position, count = actual.index(result), len(region.targets)
    target = region.targets[position]
    buffers = {x for x, storage in zip(region.buffers, actual, strict=True) if storage is operand}

    def reads(values: Iterable[Expr]) -> list[Access]:
        return [x.attr for x in loads(*values) if x.attr.buffer in buffers]

    others = [value for i, value in enumerate(region.values) if i != position]
    # Several tiles write a result that lacks one of the axes, and each would read it first.
    is_written_once = count == 1 or accessed_axes(target) >= {*region.axes}
    if operand in actual[:count] or reads(others) or not is_written_once:
        return False
    return all(
        x.buffer.dtype == target.buffer.dtype
        and x.buffer.offset(x.at) == target.buffer.offset(target.at)
        for x in reads(region.roots)
    )
