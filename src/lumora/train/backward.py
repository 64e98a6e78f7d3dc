"""Reverse-mode differentiation of a traced graph.

The backward pass visits the forward graph from its outputs to its inputs, and applies each node's
VJP rule to that node's cotangent (the gradient with respect to its value). The rules build ordinary
nodes, so the compiler later decides which forward values to keep and which to rematerialise.
Only a scan saves residuals explicitly: the carries that each of its iterations starts from.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import lumora as lm
from lumora.graph import Node, SourceLine, primitives, rebuild, walk
from lumora.train.vjp_rules import operand_cotangents

# Labels of the `call` nodes that steer differentiation. A call compiles to its first input.
STOP = "train.stop"  # No gradient passes through it.
PRIMAL = "train.source"  # An argument that is differentiated.
CUSTOM_VJP = "train.custom"  # Holds the user's backward graph: see `_custom_vjp`.
CUSTOM_OUTPUT = "train.result"  # An output of the function that has that backward graph.
CUSTOM_COTANGENT = "train.gradient"  # Stands for such an output's cotangent in that graph.

# Residuals take memory for every iteration that a loop might run, even if it exits early.
_MAX_EARLY_EXIT_ITERATIONS = 1 << 16

Pullback = Callable[[Sequence[lm.Tensor | None]], list[lm.Tensor]]
Tensors = dict[int, lm.Tensor]  # By position among a node's inputs or outputs.
_serial_numbers = count()


def is_float(x: Node | lm.Tensor) -> bool:
    return lm.isdtype(x.dtype, "real floating")


def unique(label: str, x: lm.Tensor, operands: Sequence[lm.Tensor] = ()) -> lm.Tensor:
    """`x` as a node of its own. Equal nodes are shared, but each use needs its own gradient."""
    nodes = [operand.node for operand in operands]
    return lm.Tensor(primitives.call((label, next(_serial_numbers)), x.node, nodes))


def flat_vjp(
    function: Callable[..., Sequence[lm.Tensor]], arguments: Sequence[lm.Tensor]
) -> tuple[list[lm.Tensor], Pullback]:
    """The function's outputs, and a function from their cotangents to those of `arguments`."""
    primals = [unique(PRIMAL, x) for x in arguments]
    tape = _Tape([x.node for x in primals], [y.node for y in function(*primals)])
    return _tensors(tape.outputs), tape.pullback


class _Tape:
    """The part of a forward graph through which gradients flow from `outputs` to `primals`."""

    def __init__(self, primals: list[Node], outputs: Sequence[Node]) -> None:
        self.primals, self.outputs = primals, outputs
        self._residuals: dict[Node, list[lm.Tensor]] = {}
        self._early_exits: set[Node] = set()  # Scans that replace one which may exit early.
        self._active = self._find_active()
        if scans := [node for node in self._active if node.op == "scan"]:
            self._save_residuals(scans)
            self._active = self._find_active()

    def _find_active(self) -> dict[Node, None]:
        """The primals, then each differentiable node that depends on them, inputs first."""
        active = dict.fromkeys(self.primals)
        for node in walk(self.outputs, stop=set(self.primals).__contains__):
            is_differentiable = (node.op == "scan" or is_float(node)) and _label(node) != STOP
            if is_differentiable and any(x in active for x in node.inputs):
                active[node] = None
        return active

    def _save_residuals(self, scans: list[Node]) -> None:
        """Replace each scan with one that also stacks the carries of every iteration."""
        replaced = {primal: primal for primal in self.primals}
        results = [node for node in walk(self.outputs) if node.op == "result"]
        for scan in scans:
            inputs = _tensors(rebuild(scan.inputs, replaced))
            outputs, residuals = _scan_with_residuals(scan.attr, inputs)
            replaced |= {x: outputs[x.attr].node for x in results if x.inputs[0] is scan}
            new_scan = outputs[0].node.inputs[0]
            self._residuals[new_scan] = residuals
            if scan.attr.ends_early:
                self._early_exits.add(new_scan)
        self.outputs = rebuild(self.outputs, replaced)

    def pullback(self, output_cotangents: Sequence[lm.Tensor | None]) -> list[lm.Tensor]:
        cotangents: dict[Node, lm.Tensor] = {}
        per_output: dict[Node, Tensors] = {}  # For scans and custom VJPs, with several outputs.

        def accumulate(node: Node, g: lm.Tensor | None) -> None:
            if g is None or node not in self._active:
                return
            g = lm.astype(g, node.dtype)
            if node.op == "broadcast":
                # Reducing each use's cotangent on its own keeps it a plain matrix product.
                accumulate(*operand_cotangents(node, g)[0])
            else:
                cotangents[node] = cotangents[node] + g if node in cotangents else g

        def propagate(node: Node) -> None:
            contributions: Sequence[tuple[Node, Any]] = []
            if node in per_output:
                rule = self._scan_vjp if node.op == "scan" else _custom_vjp
                contributions = rule(node, per_output.pop(node))
            elif node.op == "result":
                per_output.setdefault(node.inputs[0], {})[node.attr] = cotangents.pop(node)
            elif _label(node) == CUSTOM_OUTPUT:
                per_output.setdefault(node.inputs[1], {})[node.attr[1]] = cotangents.pop(node)
            else:
                contributions = operand_cotangents(node, cotangents.pop(node))
            for operand, g in contributions:
                accumulate(operand, g)

        for node, g in zip(self.outputs, output_cotangents, strict=True):
            with SourceLine(node.line, "gradient"):
                accumulate(node, g)
        for node in reversed(list(self._active)[len(self.primals) :]):
            if node in per_output or node in cotangents:
                with SourceLine(node.line, "gradient"):
                    propagate(node)
        return [cotangents.get(x, lm.zeros_like(lm.Tensor(x))) for x in self.primals]

    def _scan_vjp(self, scan: Node, cotangents: Tensors) -> list[tuple[Node, lm.Tensor]]:
        """A scan in the other direction, whose iterations recompute the body and apply its VJP.

        It carries the cotangents of the carries, and running sums for the values that the body
        captures. It stacks the cotangents of the sequences' rows.
        """
        loop, inputs = scan.attr, _tensors(scan.inputs)
        carries, first_captured = loop.carries, loop.carries + loop.sequences
        varied = [i for i in range(carries) if is_float(inputs[i])]
        varied += [i for i in range(carries, len(inputs)) if scan.inputs[i] in self._active]

        def iteration(carried: Tensors, row: tuple[list[lm.Tensor], Tensors]) -> Any:
            forward_row, row_cotangents = row
            body_inputs = [*forward_row, *inputs[first_captured:]]

            def body(*primals: lm.Tensor) -> list[lm.Tensor]:
                replaced = dict(zip(varied, primals, strict=True))
                return _call_body(loop, [replaced.get(i, x) for i, x in enumerate(body_inputs)])

            outputs, pullback = flat_vjp(body, [body_inputs[i] for i in varied])
            incoming = [carried.get(i) for i in range(carries)]
            incoming += [row_cotangents.get(i) for i in range(carries, len(outputs))]
            found = dict(zip(varied, pullback(incoming), strict=True))
            totals = {i: found[i] if i < carries else g + found[i] for i, g in carried.items()}
            if scan in self._early_exits:
                # After the exit, a zero cotangent may meet an infinite derivative and give NaN.
                is_running = body_inputs[0]
                totals = {i: lm.where(is_running, totals[i], g) for i, g in carried.items()}
            return totals, {i: g for i, g in found.items() if i not in carried}

        initial = {i: lm.zeros_like(inputs[i]) for i in varied if not carries <= i < first_captured}
        initial |= {i: g for i, g in cotangents.items() if i < carries}
        forward_rows = [*self._residuals[scan], *inputs[carries:first_captured]]
        rows = forward_rows, {i: g for i, g in cotangents.items() if i >= carries}
        totals, stacks = lm.scan(iteration, initial, rows, loop.length, not loop.reverse)
        return [(scan.inputs[i], g) for i, g in (totals | stacks).items()]


def _custom_vjp(node: Node, cotangents: Tensors) -> list[tuple[Node, lm.Tensor]]:
    """Apply the backward graph that `custom_gradient` traced.

    The call's operands are a placeholder for each output's cotangent, and then pairs of an argument
    and its cotangent in terms of those placeholders.
    """
    output_count, operands = node.attr[1], node.inputs[1:]
    placeholders, pairs = operands[:output_count], operands[output_count:]
    actual = {
        x: cotangents.get(i, lm.zeros_like(lm.Tensor(x))).node for i, x in enumerate(placeholders)
    }
    return list(zip(pairs[::2], _tensors(rebuild(pairs[1::2], actual)), strict=True))


def _scan_with_residuals(
    loop: Any, inputs: list[lm.Tensor]
) -> tuple[list[lm.Tensor], list[lm.Tensor]]:
    """The scan's outputs, and the stacked carries that its iterations started from."""
    carries, first_captured = loop.carries, loop.carries + loop.sequences
    if loop.ends_early and getattr(loop.length, "high", loop.length) > _MAX_EARLY_EXIT_ITERATIONS:
        limit = f"a trip count of at most {_MAX_EARLY_EXIT_ITERATIONS:,}"
        primitives.check(False, f"grad: a loop that ends early needs {limit}")

    def iteration(carry: list[lm.Tensor], row: list[lm.Tensor]) -> Any:
        outputs = _call_body(loop, [*carry, *row, *inputs[first_captured:]])
        return outputs[:carries], (outputs[carries:], carry)

    initial, rows = inputs[:carries], inputs[carries:first_captured]
    final, (stacks, residuals) = lm.scan(iteration, initial, rows, loop.length, loop.reverse)
    return final + stacks, residuals


def _call_body(loop: Any, inputs: Sequence[lm.Tensor]) -> list[lm.Tensor]:
    replaced = {old: new.node for old, new in zip(loop.body.inputs, inputs, strict=True)}
    return _tensors(rebuild(loop.body.outputs, replaced))


def _label(node: Node) -> str:
    return node.attr[0] if node.op == "call" else ""


def _tensors(nodes: Sequence[Node]) -> list[lm.Tensor]:
    return [lm.Tensor(node) for node in nodes]
