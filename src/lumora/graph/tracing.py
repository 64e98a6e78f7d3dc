"""From Python functions to graphs: `trace`, and `scan`, whose body is traced once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lumora.graph import dtypes, primitives, recording, trees
from lumora.graph.index import Index, Var, free
from lumora.graph.interpreter import interpret
from lumora.graph.node import ARGUMENTS, VIEWS, Graph, Node, ScanLoop, make, walk
from lumora.graph.primitives import check, placeholder
from lumora.graph.recording import Recording
from lumora.graph.rewriting import rebuild
from lumora.graph.size_comparisons import CheckedComparisons
from lumora.graph.stages import sizes_in
from lumora.graph.tensor import METHODS, Tensor


def trace(function: Callable[..., Any], *examples: Any) -> Graph:
    """The graph of `function` for arrays with the shapes and data types of `examples`."""
    nodes, structure = _to_nodes(examples)
    inputs = [placeholder(x.dtype, x.shape) for x in nodes]
    return record(lambda: function(*_to_tensors(structure, inputs)), inputs)[0]


def record(
    function: Callable[[], Any], inputs: Sequence[Node], into: Recording | None = None
) -> tuple[Graph, trees.Structure]:
    """Run `function`, which computes on `inputs`. Give its graph, and how its results nest."""
    recorded = into or Recording(inputs=frozenset(inputs))
    token = recording.current.set(recorded)
    try:
        with CheckedComparisons():
            outputs, structure = _to_nodes(function())
    finally:
        recording.current.reset(token)
    updates = tuple((state, new) for state, new in recorded.updates.items() if state is not new)
    conditions = tuple(recorded.conditions.items())
    graph = Graph(tuple(inputs), tuple(outputs), updates, conditions)
    return graph if into else _with_data_sizes(graph, recorded.data_sizes), structure


def _with_data_sizes(graph: Graph, found: Mapping[Node, Var]) -> Graph:
    """`graph` with the data sizes that it uses. An importer may have read others in vain."""
    if not found:
        return graph
    used = {var for margin, _ in graph.conditions for var in free(margin)}
    seen: set[Node] = set()

    def use(roots: Sequence[Node]) -> None:
        nodes = [x for x in walk(roots, stop=seen.__contains__) if x not in seen]
        seen.update(nodes)
        used.update(var for node in nodes for size in sizes_in(node) for var in free(size))

    use(graph.results)
    for node, size in reversed(list(found.items())):
        if size in used:
            use([node])
    return replace(graph, data_sizes=tuple((size, x) for x, size in found.items() if size in used))


def record_body(
    name: str, function: Callable[[], Any], inputs: Sequence[Node]
) -> tuple[Graph, trees.Structure]:
    """`record` for the function that `scan` or `vmap` is given, inside any enclosing trace.

    It sees that trace's states, but may not assign them. Its facts about sizes join that trace's.
    """
    outer = recording.current.get() or Recording()
    inner = replace(outer, updates=dict(outer.updates))
    recorded = record(function, inputs, inner)
    check(inner.updates == outer.updates, f"{name}: assign a State after the {name}, not inside it")
    return recorded


def to_results(structure: trees.Structure, nodes: Sequence[Node]) -> Any:
    """`nodes` as a tree of tensors. Outside a trace they are evaluated together, in one run."""
    if recording.current.get() is None:
        nodes = [primitives.weight(x) for x in interpret(nodes, {}, {})]
    return _to_tensors(structure, nodes)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Index | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` over the rows of `xs`; give the last carry and all `y`s."""
    (initial, carry_tree), (sequences, row_tree) = _to_nodes(init), _to_nodes(xs)
    lengths = {x.shape[0] if x.shape else None for x in sequences}
    if length is not None:
        lengths.add(length)
    found = list(lengths)
    problem = f"scan: needs one length, from `length` or the first axis of `xs`, but found {found}"
    check(len(lengths) == 1 and None not in lengths, problem)
    (iterations,) = (size for size in lengths if size is not None)
    carries = [placeholder(x.dtype, x.shape) for x in initial]
    rows = [placeholder(x.dtype, x.shape[1:]) for x in sequences]

    def run_step() -> tuple[Any, Any]:
        carry, y = step(_to_tensors(carry_tree, carries), _to_tensors(row_tree, rows))
        check(trees.flatten(carry)[1] == carry_tree, "scan: the step changes the carry's structure")
        return carry, y

    body, result_tree = record_body("scan", run_step, carries + rows)
    for old, new in zip(carries, body.outputs, strict=False):
        change = f"{old.dtype}{old.shape} into {new.dtype}{new.shape}"
        problem = f"scan: the step turns {change}, but a carry must keep its type and shape"
        check((old.dtype, old.shape) == (new.dtype, new.shape), problem)
    body, captured = _hoist_invariants(body)
    loop = ScanLoop(body, len(carries), len(rows), iterations, reverse)
    node = make("scan", (*initial, *sequences, *captured), dtypes.bool_, (), loop)
    results = [primitives.scan_result(node, i) for i in range(len(body.outputs))]
    return to_results(result_tree, results)


def ending_early(carries: Sequence[Tensor]) -> list[Tensor]:
    """Mark the scan of these final `carries` as free to stop once its first carry is false."""
    old = carries[0].node.inputs[0] if carries[0].node.op == "result" else None
    if old is None:  # Outside a trace, it has run already.
        return list(carries)
    new = make("scan", old.inputs, old.dtype, (), replace(old.attr, ends_early=True), old.line)
    return [*map(Tensor, rebuild([x.node for x in carries], {old: new}))]


def _hoist_invariants(body: Graph) -> tuple[Graph, list[Node]]:
    """Make a body's loop-invariant values its inputs. Give the new body and those values."""
    varying = set(body.inputs)
    for node in walk(body.outputs):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)

    def is_hoisted(node: Node) -> bool:
        # Views, constants and aranges cost nothing inside the loop.
        is_free = node.op in VIEWS or not (node.inputs or node.op in ARGUMENTS)
        return node not in varying and not is_free

    hoisted = [node for node in walk(body.outputs, stop=is_hoisted) if is_hoisted(node)]
    inputs = {node: placeholder(node.dtype, node.shape) for node in hoisted}
    return Graph((*body.inputs, *inputs.values()), rebuild(body.outputs, inputs)), hoisted


def _to_nodes(tree: Any) -> tuple[list[Node], trees.Structure]:
    leaves, structure = trees.flatten(tree)
    return [METHODS["asarray"](leaf).node for leaf in leaves], structure


def _to_tensors(structure: trees.Structure, nodes: Sequence[Node]) -> Any:
    return trees.unflatten(structure, map(Tensor, nodes))
