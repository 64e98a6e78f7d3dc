"""Folds the bodies of scans, to which weights are passed as if they were inputs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from lumora.compiler.constants.analysis import Constants
from lumora.compiler.constants.editing import edit
from lumora.graph.node import VIEWS, Graph, Node, make, walk
from lumora.graph.primitives import placeholder
from lumora.graph.rewriting import rebuild

# Takes a graph, and how often its nodes are read from outside it.
Fold = Callable[[Graph, Counter[Node]], Graph]


def fold_in_scans(constants: Constants, fold: Fold) -> Graph:
    folded = {}
    for scan in constants.graph.leaves("scan"):
        if (new := _fold_body(constants, scan, fold)) is not None:
            folded[scan] = new

    def replace_scan(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in folded:
            return None
        body, kept, captured = folded[node]
        operands = (*(inputs[i] for i in kept), *captured)
        return make("scan", operands, node.dtype, (), replace(node.attr, body=body), node.line)

    return edit(constants.graph, replace_scan) if folded else constants.graph


def _fold_body(
    constants: Constants, scan: Node, fold: Fold
) -> tuple[Graph, list[int], list[Node]] | None:
    """The new body, which of the scan's operands it keeps, and the constants that it captures."""
    body, first_captured = scan.attr.body, scan.attr.carries + scan.attr.sequences
    is_inlined = [i >= first_captured and x in constants.found for i, x in enumerate(scan.inputs)]
    kept = [i for i, inlined in enumerate(is_inlined) if not inlined]
    inlined = {body.inputs[i]: x for i, x in enumerate(scan.inputs) if is_inlined[i]}
    opened = Graph(tuple(body.inputs[i] for i in kept), rebuild(body.outputs, inlined))

    subgraph = walk(inlined.values())
    inside = Counter([*inlined.values(), *(x for node in subgraph for x in node.inputs)])
    folded = fold(opened, Counter({x: constants.readers[x] - inside[x] for x in subgraph}))
    if folded is opened:
        return None

    # What was captured is captured again, as is what folding has made of it.
    varying, stays = set(folded.inputs), {*body.nodes(), *set(opened.nodes()).difference(subgraph)}
    for node in folded.nodes():
        if not varying.isdisjoint(node.inputs):
            varying.add(node)

    def is_captured(node: Node) -> bool:
        is_free = node.op in (*VIEWS, "const", "arange")
        return not (is_free or node in varying or node in stays)

    captured = [node for node in walk(folded.outputs, stop=is_captured) if is_captured(node)]
    inputs = {node: placeholder(node.dtype, node.shape) for node in captured}
    closed = Graph((*folded.inputs, *inputs.values()), rebuild(folded.outputs, inputs))
    return closed, kept, captured
