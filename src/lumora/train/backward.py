"""The backward pass: the graph is walked from its results, and each node's rule adds to it."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import lumora as lm
from lumora.graph import Node, primitives, rebuild, walk
from lumora.train.rules import RULES, operands_of

STOP, SOURCE, CUSTOM, CUSTOM_RESULT, CUSTOM_GRADIENT = (
    f"train.{name}" for name in ("stop", "source", "custom", "result", "gradient")
)
Pullback = Callable[[Sequence[lm.Tensor | None]], list[lm.Tensor]]
_numbers = count()
# The backward pass stores the carries of every iteration that a loop could take.
MOST_ITERATIONS = 1 << 16


def is_float(x: Node | lm.Tensor) -> bool:
    return lm.isdtype(x.dtype, "real floating")


def unique(label: str, x: lm.Tensor, operands: Sequence[lm.Tensor] = ()) -> lm.Tensor:
    """`x` as a node of its own. Equal nodes are one, but each use needs its own gradient."""
    return lm.Tensor(primitives.call((label, next(_numbers)), x.node, [y.node for y in operands]))


def _label(node: Node) -> str:
    return node.attr[0] if node.op == "call" else ""


def linearise(
    function: Callable[..., Sequence[lm.Tensor]], arguments: Sequence[lm.Tensor]
) -> tuple[list[lm.Tensor], Pullback]:
    """The function's results, and what gives the gradients of `arguments` from theirs."""
    sources = [unique(SOURCE, x) for x in arguments]
    tape = _Tape([x.node for x in sources], [y.node for y in function(*sources)])
    return [*map(lm.Tensor, tape.results)], tape.pull


class _Tape:
    """`varying` has, in order, each node that a gradient may pass through."""

    def __init__(self, sources: list[Node], results: list[Node]) -> None:
        self.sources, self.results = sources, results
        self.histories: dict[Node, list[lm.Tensor]] = {}
        self.with_condition: set[Node] = set()  # Scans that stand for ones that end early.
        self.varying = self._find_varying()
        if scans := [node for node in self.varying if node.op == "scan"]:
            self._keep_histories(scans)
            self.varying = self._find_varying()

    def _find_varying(self) -> dict[Node, None]:
        varying = dict.fromkeys(self.sources)
        for node in walk(self.results, varying.copy().__contains__):
            may_pass = (node.op == "scan" or is_float(node)) and _label(node) != STOP
            if may_pass and any(x in varying for x in node.inputs):
                varying[node] = None
        return varying

    def _keep_histories(self, scans: list[Node]) -> None:
        """Each scan gives way to one that also stacks the carries that its turns start from."""
        new: dict[Node, Node] = {source: source for source in self.sources}
        results = [node for node in walk(self.results) if node.op == "result"]
        for scan in scans:
            loop, given = scan.attr, [*map(lm.Tensor, rebuild(scan.inputs, new))]
            outputs, history = _scan_with_history(loop, given)
            new |= {x: outputs[x.attr].node for x in results if x.inputs[0] is scan}
            replacement = outputs[0].node.inputs[0]
            self.histories[replacement] = history
            if loop.ends_early:
                self.with_condition.add(replacement)
        self.results = list(rebuild(self.results, new))

    def pull(self, given: Sequence[lm.Tensor | None]) -> list[lm.Tensor]:
        gradients: dict[Node, lm.Tensor] = {}
        parts: dict[Node, dict[int, lm.Tensor]] = {}  # For nodes with several results.

        def send(node: Node, g: lm.Tensor | None) -> None:
            if g is None or node not in self.varying:
                return
            g = lm.astype(g, node.dtype)
            if node.op == "broadcast":  # Summed at once, each use stays a plain product.
                send(node.inputs[0], _apply(node, g)[0][1])
            else:
                gradients[node] = gradients[node] + g if node in gradients else g

        for node, g in zip(self.results, given, strict=True):
            send(node, g)
        for node in reversed([*self.varying][len(self.sources) :]):
            sent: Sequence[tuple[Node, Any]] = []
            if node in parts:
                several = self._scan if node.op == "scan" else _custom
                sent = several(node, parts.pop(node))
            elif (g := gradients.pop(node, None)) is None:
                continue
            elif node.op == "result":
                parts.setdefault(node.inputs[0], {})[node.attr] = g
            elif _label(node) == CUSTOM_RESULT:
                parts.setdefault(node.inputs[1], {})[node.attr[1]] = g
            else:
                sent = _apply(node, g)
            for operand, part in sent:
                send(operand, part)
        return [
            gradients[x] if x in gradients else lm.zeros_like(lm.Tensor(x)) for x in self.sources
        ]

    def _scan(self, node: Node, given: dict[int, lm.Tensor]) -> list[tuple[Node, lm.Tensor]]:
        """A scan the other way. Each turn computes its step again, and goes back through it."""
        loop, inputs = node.attr, [*map(lm.Tensor, node.inputs)]
        carries, rows = loop.carries, loop.carries + loop.sequences
        wanted = [
            i
            for i, x in enumerate(node.inputs)
            if (is_float(x) if i < carries else x in self.varying)
        ]

        def turn(carried: dict[int, lm.Tensor], row: Any) -> Any:
            start, incoming = [*row[0], *inputs[rows:]], row[1]

            def step(*varied: lm.Tensor) -> list[lm.Tensor]:
                replaced = dict(zip(wanted, varied, strict=True))
                return _run(loop, [replaced.get(i, x) for i, x in enumerate(start)])

            results, pull = linearise(step, [start[i] for i in wanted])
            arriving = [(carried if i < carries else incoming).get(i) for i in range(len(results))]
            found = dict(zip(wanted, pull(arriving), strict=True))
            totals = {
                i: found[i] if i < carries else total + found[i] for i, total in carried.items()
            }
            if node in self.with_condition:
                # After the exit, a gradient of zero may meet an infinite slope, and give NaN.
                totals = {i: lm.where(start[0], totals[i], g) for i, g in carried.items()}
            return totals, {i: g for i, g in found.items() if i not in carried}

        last = {i: lm.zeros_like(inputs[i]) for i in wanted if not carries <= i < rows}
        last |= {i: g for i, g in given.items() if i < carries}
        stacked = (
            [*self.histories[node], *inputs[carries:rows]],
            {i: g for i, g in given.items() if i >= carries},
        )
        totals, stacks = lm.scan(turn, last, stacked, loop.length, not loop.reverse)
        return [(node.inputs[i], g) for i, g in (totals | stacks).items()]


def _apply(node: Node, g: lm.Tensor) -> list[tuple[Node, Any]]:
    name, operands, settings = operands_of(node)
    found = RULES[name](g, lm.Tensor(node), [*map(lm.Tensor, operands)], settings)
    return list(zip(operands, found, strict=False))


def _custom(node: Node, given: dict[int, lm.Tensor]) -> list[tuple[Node, lm.Tensor]]:
    """Its operands stand in for the results' gradients; then come arguments, each with its own."""
    stand_ins, pairs = node.inputs[1 : 1 + node.attr[1]], node.inputs[1 + node.attr[1] :]
    actual = {x: given.get(i, lm.zeros_like(lm.Tensor(x))).node for i, x in enumerate(stand_ins)}
    return list(zip(pairs[::2], map(lm.Tensor, rebuild(pairs[1::2], actual)), strict=True))


def _run(loop: Any, inputs: Sequence[lm.Tensor]) -> list[lm.Tensor]:
    given = {old: new.node for old, new in zip(loop.body.inputs, inputs, strict=True)}
    return [*map(lm.Tensor, rebuild(loop.body.outputs, given))]


def _scan_with_history(
    loop: Any, given: list[lm.Tensor]
) -> tuple[list[lm.Tensor], list[lm.Tensor]]:
    carries, rows = loop.carries, loop.carries + loop.sequences
    most = getattr(loop.length, "high", loop.length)
    primitives.check(
        not loop.ends_early or most <= MOST_ITERATIONS,
        f"grad: a loop that ends early needs a trip count of at most {MOST_ITERATIONS:,}",
    )

    def turn(carry: list[lm.Tensor], row: list[lm.Tensor]) -> Any:
        results = _run(loop, [*carry, *row, *given[rows:]])
        return results[:carries], (results[carries:], carry)

    last, (stacks, history) = lm.scan(
        turn, given[:carries], given[carries:rows], loop.length, loop.reverse
    )
    return last + stacks, history
