"""From Python functions to graphs: `trace`, and `scan`, whose body is traced once."""

from collections.abc import Callable, Sequence
from typing import Any

from lumora.graph import dtypes, primitives, recording, trees
from lumora.graph.index import Index
from lumora.graph.interpreter import interpret
from lumora.graph.node import ARGUMENTS, VIEWS, Graph, Loop, Node, make, walk
from lumora.graph.primitives import check, placeholder
from lumora.graph.rewriting import rebuild
from lumora.graph.tensor import METHODS, Tensor


def record(function: Callable[[], Any], inputs: Sequence[Node]) -> tuple[Graph, trees.Structure]:
    """The graph of what `function` makes of `inputs`, and how its results are nested."""
    seen = recording.Recording()
    token = recording.current.set(seen)
    try:
        leaves, structure = trees.flatten(function())
        outputs = tuple(METHODS["asarray"](leaf).node for leaf in leaves)
    finally:
        recording.current.reset(token)
    updates = tuple((state, new) for state, new in seen.updates.items() if state is not new)
    return Graph(tuple(inputs), outputs, updates, tuple(seen.conditions.items())), structure


def trace(function: Callable[..., Any], *examples: Any) -> Graph:
    """The graph of `function` for arrays with the shapes and data types of `examples`."""
    leaves, structure = trees.flatten(examples)
    inputs = [placeholder(x.dtype, x.shape) for x in map(METHODS["asarray"], leaves)]
    return record(lambda: function(*trees.unflatten(structure, map(Tensor, inputs))), inputs)[0]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Index | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` over the rows of `xs`; give the last carry and all `y`s."""
    (starts, carry_tree), (sequences, row_tree) = _nodes(init), _nodes(xs)
    lengths = {x.shape[0] if x.shape else None for x in sequences}
    lengths |= set() if length is None else {length}
    check(len(lengths) == 1 and None not in lengths, f"scan: needs one length, not {lengths}")
    carries = [placeholder(x.dtype, x.shape) for x in starts]
    rows = [placeholder(x.dtype, x.shape[1:]) for x in sequences]
    outer = recording.current.get() or recording.Recording()

    def run_step() -> tuple[Any, Any]:
        inner = recording.current.get()
        assert inner is not None
        inner.updates, inner.conditions = dict(outer.updates), outer.conditions
        carry = trees.unflatten(carry_tree, map(Tensor, carries))
        carry, y = step(carry, trees.unflatten(row_tree, map(Tensor, rows)))
        check(inner.updates == outer.updates, "scan: assign a State after the scan, not inside it")
        check(trees.flatten(carry)[1] == carry_tree, "scan: the step changes the carry's structure")
        return carry, y

    body, result_tree = record(run_step, carries + rows)
    for old, new in zip(carries, body.outputs, strict=False):
        change = f"{old.dtype}{old.shape} into {new.dtype}{new.shape}"
        check((old.dtype, old.shape) == (new.dtype, new.shape), f"scan: the step turns {change}")
    body, captured = _close(body)
    turns = lengths.pop()
    assert turns is not None
    loop = Loop(body, len(carries), len(rows), turns, reverse)
    node = make("scan", (*starts, *sequences, *captured), dtypes.bool_, (), loop)
    results = [
        make("result", (node,), x.dtype, x.shape if i < len(carries) else (turns, *x.shape), i)
        for i, x in enumerate(body.outputs)
    ]
    if recording.current.get() is None:
        results = [primitives.weight(x) for x in interpret(results, {}, {})]
    return trees.unflatten(result_tree, map(Tensor, results))


def _nodes(tree: Any) -> tuple[list[Node], trees.Structure]:
    leaves, structure = trees.flatten(tree)
    return [METHODS["asarray"](leaf).node for leaf in leaves], structure


def _close(body: Graph) -> tuple[Graph, list[Node]]:
    """Turn what is the same in every turn into inputs, so that it is computed once, outside."""
    varying = set(body.inputs)
    for node in walk(body.outputs):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)

    def is_captured(node: Node) -> bool:
        stays = node in varying or node.op in VIEWS  # A view costs nothing inside the loop.
        return not stays and (bool(node.inputs) or node.op in ARGUMENTS)

    captured = [node for node in walk(body.outputs, is_captured) if is_captured(node)]
    stand_ins = {node: placeholder(node.dtype, node.shape) for node in captured}
    return Graph((*body.inputs, *stand_ins.values()), rebuild(body.outputs, stand_ins)), captured
