"""Puts sums of int8 products into the form that a device's fastest dot instruction takes.

Every form gives the same integers. With `w` a weight and `x` what its rows share:

    as written   sum(w * x)                           Arm multiplies signed bytes
    offset       sum((w + 128) * x) - 128 * sum(x)    VNNI needs one unsigned operand
    widened      sum(w * int16(x))                    AVX2's products of bytes would saturate
"""

from collections.abc import Sequence

from lumora.compiler.laws.apply import RewrittenGraph
from lumora.compiler.target import Dot
from lumora.graph import dtypes, primitives
from lumora.graph.node import VIEWS, Node, SourceLine
from lumora.graph.rewriting import rewrite_graph

_OFFSET = 128
_UNPADDED_VIEWS = tuple(op for op in VIEWS if op not in ("pad", "window"))


def adapt_dot_operands(rewritten: RewrittenGraph, dots: Sequence[Dot]) -> RewrittenGraph:
    """`dots` are the device's instructions, the best first."""
    forms = {
        (dtypes.int8, dtypes.int8): None,
        (dtypes.uint8, dtypes.int8): _with_offset,
        (dtypes.int16, dtypes.int16): _widened,
    }
    usable = ((x.weight, x.shared) for x in dots if not x.limit)
    form = next((forms[types] for types in usable if types in forms), None)
    if form is None:
        return rewritten
    new: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op == "scan":
            return None
        new[node] = node if inputs == node.inputs else node.with_inputs(inputs)
        if factors := _byte_factors(new[node]):
            with SourceLine(node.line):
                new[node] = form(*factors, node.attr[1])
        return new[node]

    graph = rewrite_graph(rewritten.graph, rule)
    tables, stored, nested = (
        frozenset(new.get(x, x) for x in nodes)
        for nodes in (rewritten.tables, rewritten.stored, rewritten.nested)
    )
    return RewrittenGraph(graph, rewritten.applied, tables, stored, nested)


def _byte_factors(total: Node) -> tuple[Node, Node] | None:
    """The weight and the shared factor, if `total` is a sum of their widened int8 products."""
    if total.op != "reduce" or total.attr[0] != "sum" or total.dtype != dtypes.int32:
        return None
    product = total.inputs[0]
    if product.op != "mul" or any(_bytes_of(x) is None for x in product.inputs):
        return None
    shared, weight = sorted(product.inputs, key=_is_weight)
    if not _is_weight(weight) or _is_weight(shared) or shared.op != "broadcast":
        return None
    own = _unbroadcast(shared).shape
    return (weight, shared) if all(own[i] == product.shape[i] for i in total.attr[1]) else None


def _with_offset(weight: Node, shared: Node, axes: tuple[int, ...]) -> Node:
    signed = _bytes_of(weight)
    assert signed
    unsigned = _apply("add", primitives.bitcast(signed, dtypes.uint8), _OFFSET)
    total = _sum_of_products(_with_bytes(weight, unsigned), shared, axes)
    excess = _apply("mul", primitives.reduce("sum", _unbroadcast(shared), axes), -_OFFSET)
    return primitives.elementwise("add", total, primitives.broadcast(excess, total.shape))


def _widened(weight: Node, shared: Node, axes: tuple[int, ...]) -> Node:
    narrow = _bytes_of(shared)
    assert narrow
    wide = _with_bytes(shared, primitives.cast(narrow, dtypes.int16))
    return _sum_of_products(weight, wide, axes)


def _sum_of_products(a: Node, b: Node, axes: tuple[int, ...]) -> Node:
    return primitives.reduce("sum", primitives.elementwise("mul", a, b), axes)


def _apply(op: str, x: Node, value: int) -> Node:
    constant = primitives.broadcast(primitives.constant(value, x.dtype), x.shape)
    return primitives.elementwise(op, x, constant)


def _unbroadcast(x: Node) -> Node:
    """What `x` broadcasts, with as many axes as `x` has."""
    source = x
    while source.op == "broadcast":
        source = source.inputs[0]
    return primitives.reshape(source, (1,) * (len(x.shape) - len(source.shape)) + source.shape)


def _bytes_of(x: Node) -> Node | None:
    """The int8 value that `x` widens and views, if there is one."""
    while x.op in _UNPADDED_VIEWS:
        x = x.inputs[0]
    return x.inputs[0] if x.op == "cast" and x.inputs[0].dtype == dtypes.int8 else None


def _with_bytes(x: Node, other: Node) -> Node:
    """`x` with `other` in place of `_bytes_of(x)`."""
    if x.op == "cast":
        return primitives.cast(other, x.dtype)
    return x.with_inputs([_with_bytes(x.inputs[0], other)])


def _is_weight(x: Node) -> bool:
    while x.op in (*_UNPADDED_VIEWS, "cast", "gather"):
        x = x.inputs[0]
    return x.op == "weight"
