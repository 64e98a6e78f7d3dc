"""Predication: makes a traced subgraph harmless where the model would not have run it.

Both branches of an `If` are computed, and a loop's body may be computed after its exit. Those
values are discarded, but a bad index would still fail the call, and an inner loop might never end.
So each node gets a predicate, a boolean scalar that is true where the model runs it. While that is
false, the node's indices become 0, and a loop does not start.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

import lumora as lm
from lumora.graph import Graph, Node, interpret, least, low, make, primitives, rewrite, walk
from lumora.onnx import values
from lumora.onnx.folding import VIEW_OPS
from lumora.onnx.values import Value

_FIRST_INDEX = {"gather": 1, "scatter": 2}  # Where the indices start among a node's inputs.


def predicate_branch(
    results: Sequence[lm.Tensor], captured: list[Value], taken: lm.Tensor
) -> list[lm.Tensor]:
    """A branch's results, which can fail only if it is `taken`. What it `captured` always runs."""
    predicates = dict.fromkeys(_own_nodes(results, captured), taken.node)
    return [*map(lm.Tensor, _apply_predicates([x.node for x in results], predicates))]


def predicate_loop_body(
    results: Sequence[lm.Tensor],
    captured: list[Value],
    inputs: Collection[Node],
    starts: lm.Tensor | None,
    continues: lm.Tensor | None,
) -> list[lm.Tensor]:
    """A loop body's results, which can fail only while the loop `continues`. None means always.

    Loop-invariant nodes, which do not depend on the body's `inputs`, are computed before the loop.
    They can fail only if the loop `starts`.
    """
    if starts is None and continues is None:
        return list(results)
    nodes = _own_nodes(results, captured)
    varying = _dependents(nodes, inputs)
    flags = {node: continues if node in varying else starts for node in nodes}
    predicates = {node: flag.node for node, flag in flags.items() if flag is not None}
    return [*map(lm.Tensor, _apply_predicates([x.node for x in results], predicates))]


def index_error(like: lm.Tensor, when: lm.Tensor) -> lm.Tensor:
    """Zeros shaped `like` a tensor, which raise `IndexError` in any call where `when` is true."""
    table = lm.asarray(np.zeros(2, like.dtype))
    return lm.broadcast_to(table[lm.where(when, 2, 0)], like.shape)


def _own_nodes(results: Sequence[lm.Tensor], captured: list[Value]) -> list[Node]:
    """The nodes behind a subgraph's results, without those behind the values that it captured."""
    outside = set(walk(x.node for x in values.tensors_in(captured)))
    return [
        x for x in walk((x.node for x in results), stop=outside.__contains__) if x not in outside
    ]


def _dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources`, and those of the topologically sorted `nodes` that depend on them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _apply_predicates(roots: Sequence[Node], predicates: Mapping[Node, Node]) -> list[Node]:
    nodes = walk(roots)
    unfoldable = _dependents(nodes, (x for x in nodes if x.op in ("input", "scan", *_FIRST_INDEX)))

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in predicates or node.op not in ("scan", *_FIRST_INDEX):
            return None
        if node.op == "scan":
            return _predicate_scan(node, inputs, predicates[node])
        masked, positions = list(inputs), range(_FIRST_INDEX[node.op], len(inputs))
        for i, size in zip(positions, node.inputs[0].shape, strict=False):
            if not _is_in_range(node.inputs[i], size, unfoldable):
                masked[i] = _zero_unless(predicates[node], inputs[i], size)
        return node.with_inputs(masked)

    new = rewrite(roots, rule)
    return [new[root] for root in roots]


def _predicate_scan(scan: Node, inputs: tuple[Node, ...], predicate: Node) -> Node | None:
    """A `while` loop adds the predicate to its condition. Other loops pass it to their body."""
    if scan.attr.ends_early:
        condition = primitives.elementwise("bitand", inputs[0], predicate)
        return scan.with_inputs((condition, *inputs[1:]))
    body, flag = scan.attr.body, primitives.placeholder(lm.bool, ())
    outputs = tuple(_apply_predicates(body.outputs, dict.fromkeys(body.nodes(), flag)))
    if outputs == body.outputs:
        return None
    loop = replace(scan.attr, body=Graph((*body.inputs, flag), outputs))
    return make("scan", (*inputs, predicate), scan.dtype, scan.shape, loop, scan.line)


def _is_in_range(index: Node, size: values.Size, unfoldable: Collection[Node]) -> bool:
    """Whether an index is provably valid. It is then left alone, which optimises better."""
    if 0 in index.shape:
        return True
    while index.op in VIEW_OPS:
        index = index.inputs[0]
    if index.op == "arange":
        return low(index.attr) >= 0 and low(size - index.attr - index.shape[0]) >= 0
    if index not in unfoldable:
        with suppress(KeyError):  # The interpreter raises this at a symbolic size.
            (positions,), min_size = interpret([index], {}, {}), low(size)
            return bool(((-min_size <= positions) & (positions < min_size)).all())
    return False


def _zero_unless(predicate: Node, index: Node, size: values.Size) -> Node:
    if low(size) < 1:
        # Index 0 is invalid in an empty axis. Slicing element 0 makes the program assume that the
        # axis is not empty, and sizes that break an assumption get a program of their own.
        primitives.slice_(primitives.arange(size), (0,), (least(prod(index.shape), 1),), (1,))
    return lm.where(lm.Tensor(predicate), lm.Tensor(index), 0).node
