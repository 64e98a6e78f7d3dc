"""Splitting a graph into stages, so that each size that depends on data is known before it is used.

Every node is computed in the first stage that knows all of its sizes. Work that comes before a data
size is therefore compiled once, and only what follows is compiled for each bucket of that size.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from lumora.graph.data_sizes import depends_on_data
from lumora.graph.index import Index, Var, count, free, least, low, substitute
from lumora.graph.node import VIEWS, Graph, Node, indices_of, make, walk
from lumora.graph.primitives import placeholder
from lumora.graph.rewriting import rebuild, rewrite


class Stage(NamedTuple):
    """`reads` and `gives` are the whole graph's nodes for the inputs and outputs of `graph`."""

    graph: Graph
    reads: tuple[Node, ...]
    gives: tuple[Node, ...]
    data_sizes: tuple[tuple[Var, Node], ...]  # The sizes that are known after this stage.
    conditions: tuple[tuple[Index, str], ...]  # The conditions that can then be checked.


def split_into_stages(graph: Graph) -> list[Stage]:
    """States change only in the last stage, so a call that fails changes none."""
    stage_of, known_in = _stage_numbers(graph)
    last = max(known_in.values(), default=0)
    is_recomputed = _recomputation_test(graph)
    gives: dict[int, dict[Node, None]] = defaultdict(dict)  # Ordered sets.
    for node in (*(x for _, x in graph.data_sizes), *graph.outputs):
        gives[stage_of[node]][node] = None
    stages = []
    for number in reversed(range(last + 1)):

        def is_read(node: Node, number: int = number) -> bool:
            return node.op == "input" or (stage_of[node] < number and not is_recomputed(node))

        updates = dict(graph.updates if number == last else ())
        outputs = tuple(gives[number])
        roots = [*outputs, *updates.values()]
        inputs = {x: placeholder(x.dtype, x.shape) for x in walk(roots, is_read) if is_read(x)}
        for node in inputs:
            if node.op != "input":
                gives[stage_of[node]][node] = None
        new = rebuild(roots, inputs)
        changes = tuple(zip(updates, new[len(outputs) :], strict=True))
        own = Graph(tuple(inputs.values()), new[: len(outputs)], changes)
        sizes = tuple(x for x in graph.data_sizes if known_in[x[0]] == number + 1)
        conditions = tuple(x for x in graph.conditions if _latest([x[0]], known_in) == number + 1)
        stages.append(Stage(own, tuple(inputs), outputs, sizes, conditions))
    return stages[::-1]


def _stage_numbers(graph: Graph) -> tuple[dict[Node, int], dict[Var, int]]:
    """The first stage that can compute each node, and the first that knows each data size."""
    stage_of: dict[Node, int] = {}
    known_in: dict[Var, int] = {}

    def place(roots: Iterable[Node]) -> None:
        for node in walk(roots, stop=stage_of.__contains__):
            if node not in stage_of:
                earliest = _latest(sizes_in(node), known_in)
                stage_of[node] = max([earliest, *(stage_of[x] for x in node.inputs)])

    for size, node in graph.data_sizes:
        place([node])
        known_in[size] = stage_of[node] + 1
    place(graph.results)
    return stage_of, known_in


def _latest(sizes: Iterable[Index], known_in: Mapping[Var, int]) -> int:
    return max((known_in.get(var, 0) for size in sizes for var in free(size)), default=0)


def _recomputation_test(graph: Graph) -> Callable[[Node], bool]:
    """A test for the nodes that a later stage recomputes, since storing them would cost more."""
    variable: set[Node] = set()
    for node in graph.nodes():
        if node.op in ("input", "state") or not variable.isdisjoint(node.inputs):
            variable.add(node)

    def is_recomputed(node: Node) -> bool:
        is_product = node.op == "mul" and all(x.op == "broadcast" for x in node.inputs)
        return node not in variable or node.op in (*VIEWS, "state") or is_product

    return is_recomputed


def sizes_in(node: Node) -> list[Index]:
    """Every size that a node mentions."""
    sizes = list(node.shape)
    if node.op == "arange":
        sizes.append(node.attr)
    elif node.op in ("slice", "pad"):
        sizes += node.attr[0]
    elif node.op == "scan":
        sizes += [node.attr.length, *(n for x in node.attr.body.nodes() for n in sizes_in(x))]
    return sizes


def uses_data_sizes(root: Node) -> bool:
    """Whether a node is computed from any size that depends on data."""
    return any(depends_on_data(*sizes_in(node)) for node in walk([root]))


def indexed_axes(graph: Graph, repeats: Index = 1) -> Iterator[tuple[Index, Node]]:
    """For each gather and scatter, a margin that is negative if it indexes an empty axis.

    A kernel reports a bad index and goes on with the index 0, so that must exist.
    """
    for node in graph.nodes():
        if node.op == "scan":
            yield from indexed_axes(node.attr.body, repeats * node.attr.length)
        for index, size in zip(
            indices_of(node), node.inputs[0].shape if node.inputs else (), strict=False
        ):
            if low(size) < 1:
                yield size - least(count(index.shape) * repeats, 1), node


def with_sizes(graph: Graph, values: Mapping[Var, Index]) -> Graph:
    """`graph` with other sizes in place of some of its symbolic ones."""

    def resized(sizes: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(substitute(size, values) for size in sizes)

    def resize(node: Node, inputs: tuple[Node, ...]) -> Node:
        attr = node.attr
        if node.op == "arange":
            attr = substitute(attr, values)
        elif node.op in ("slice", "pad"):
            attr = resized(attr[0]), attr[1]
        elif node.op == "scan":
            length = substitute(attr.length, values)
            attr = replace(attr, body=with_sizes(attr.body, values), length=length)
        return make(node.op, inputs, node.dtype, resized(node.shape), attr, node.line)

    new = rewrite(graph.inputs + graph.results, resize)
    return Graph(
        tuple(new[x] for x in graph.inputs),
        tuple(new[x] for x in graph.outputs),
        tuple((state, new[x]) for state, x in graph.updates),
        tuple((substitute(margin, values), message) for margin, message in graph.conditions),
        data_sizes=tuple((size, new[x]) for size, x in graph.data_sizes),
    )
