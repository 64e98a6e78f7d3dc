"""Whether rows can share a call. The service puts different callers' rows side by side."""

from collections.abc import Mapping

from lumora.archive.function import Port, Variant
from lumora.errors import ShapeError
from lumora.graph import index as ix
from lumora.graph.index import Index
from lumora.graph.node import Node, walk


def check_batch(
    name: str, inputs: Mapping[str, Port], outputs: Mapping[str, Port], variants: list[Variant]
) -> None:
    """It finds the usual ways in which rows meet. That they never do is the exporter's word."""

    def refuse(reason: str) -> ShapeError:
        return ShapeError(f"rows cannot be batched along {name!r}: {reason}")

    def varies(size: Index) -> bool:
        return any(var.name == name for var in ix.free(size))

    for label, port in inputs.items():
        if port.size == name or port.shape.count(name) > 1:
            raise refuse(f"the input {label!r} may have it only as one axis")
    for label, port in outputs.items():
        if port.shape.count(name) != 1:
            raise refuse(f"the output {label!r} must have it as exactly one axis")
    for graph, _ in variants:
        if graph.updates:
            raise refuse("the function changes a state")
        nodes = walk(graph.outputs, stop=_is_assertion)
        nodes += [x for node in nodes if node.op == "scan" for x in node.attr.body.nodes(deep=True)]
        for node in nodes:
            if any(map(varies, _crossed(node))):
                raise refuse(f"a {node.op} runs across them ({node.line})")


def _is_assertion(node: Node) -> bool:
    """A look-up among true values can fail a call, but tells no row anything of another."""
    table = node.inputs[0] if node.op == "gather" else None
    return bool(table and table.op == "weight" and table.dtype == bool and table.attr.array.all())


def _crossed(node: Node) -> list[Index]:
    """The sizes of the axes along which a node mixes elements."""
    if node.op == "reduce":
        return [node.inputs[0].shape[axis] for axis in node.attr[1]]
    if node.op == "window":
        return [node.inputs[0].shape[node.attr[0]]]
    if node.op == "slice":
        views = zip(node.inputs[0].shape, node.shape, node.attr[1], strict=True)
        return [old for old, new, step in views if (old, 1) != (new, step)]
    return [node.attr.length] if node.op == "scan" and node.attr.carries else []
