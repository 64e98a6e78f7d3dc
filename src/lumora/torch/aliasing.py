"""Finds the outputs of an FX graph that are views, and so must share memory with another tensor.

Lumora's outputs never alias. So these views are made by PyTorch, from Lumora's results.
"""

import operator
from collections import Counter

from torch.fx import Graph, Node, map_arg


def view_source(node: Node) -> Node | None:
    """The operand that this node is a view of, if it is a view or a list of views."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    producer = source if node.target is operator.getitem else node
    return source if getattr(producer.target, "is_view", False) else None


def view_base(node: Node) -> Node:
    """The tensor at the end of a chain of views, which owns the memory."""
    while (source := view_source(node)) is not None:
        node = source
    return node


def split_off_output_views(graph: Graph) -> set[Node]:
    """Copies to the graph's end the view operations that PyTorch must run, and returns the copies.

    They are those behind each output that aliases an input or another output.
    """
    output, copies = graph.output_node(), dict[Node, Node]()
    outputs_per_base = Counter(map(view_base, output.all_input_nodes))

    def copy(node: Node) -> Node:
        if view_source(node) is not None and node not in copies:
            copies[node] = graph.node_copy(node, lambda x: copy(x) if x is view_source(node) else x)
        return copies.get(node, node)

    def output_for(node: Node) -> Node:
        base = view_base(node)
        return copy(node) if base.op == "placeholder" or outputs_per_base[base] > 1 else node

    with graph.inserting_before(output):
        output.args = map_arg(output.args, output_for)
    return set(copies.values())
