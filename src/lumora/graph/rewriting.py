"""The one way to rewrite a graph: visit its nodes, inputs first, and let a rule replace any."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from lumora.graph.node import Graph, Node, make, walk

# Takes a node of the old graph and its rewritten inputs. Gives the node that takes its place, or
# None to keep the same operation on those inputs.
Rule = Callable[[Node, tuple[Node, ...]], Node | None]


def rewrite(
    roots: Iterable[Node], rule: Rule | None = None, replaced: Mapping[Node, Node] | None = None
) -> dict[Node, Node]:
    """Maps each node under `roots` to its rewritten form.

    The nodes in `replaced` already have theirs, so neither they nor their inputs are visited.
    """
    new = dict(replaced or {})
    for node in walk(roots, stop=new.__contains__):
        if node not in new:
            inputs = tuple(new[x] for x in node.inputs)
            new[node] = (rule(node, inputs) if rule else None) or node.with_inputs(inputs)
    return new


def rebuild(roots: Iterable[Node], replaced: Mapping[Node, Node]) -> tuple[Node, ...]:
    """`roots` with some of the nodes under them replaced by others of the same type."""
    roots = tuple(roots)
    new = rewrite(roots, replaced=replaced)
    return tuple(new[root] for root in roots)


def rewrite_graph(graph: Graph, rule: Rule) -> Graph:
    """`graph` rewritten by `rule`, including the bodies of scans that it does not replace."""

    def also_in_scans(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        new = rule(node, inputs)
        if new or node.op != "scan":
            return new
        loop = replace(node.attr, body=rewrite_graph(node.attr.body, rule))
        return make(node.op, inputs, node.dtype, node.shape, loop, node.line)

    new = rewrite(graph.inputs + graph.results, also_in_scans)
    updates = tuple((state, new[x]) for state, x in graph.updates if new[x] is not state)
    outputs, checks = (tuple(new[x] for x in nodes) for nodes in (graph.outputs, graph.checks))
    sizes = tuple((size, new[x]) for size, x in graph.data_sizes)
    return replace(graph, outputs=outputs, updates=updates, checks=checks, data_sizes=sizes)


def inline_calls(graph: Graph, keeps: Callable[[Any], bool] | None = None) -> Graph:
    """`graph` with each `call` replaced by its value, except those whose label `keeps` accepts."""

    def inline(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return inputs[0] if node.op == "call" and not (keeps and keeps(node.attr)) else None

    return rewrite_graph(graph, inline)
