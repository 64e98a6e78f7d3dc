"""Results that share memory. PyTorch finds the views that it owes the user from their strides."""

import operator
from collections import Counter

from torch.fx import Graph, Node, map_arg


def viewed(node: Node) -> Node | None:
    """The operand whose memory this node shows, if it is a view or a list of views."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    made_by = source if node.target is operator.getitem else node
    return source if getattr(made_by.target, "is_view", False) else None


def root(node: Node) -> Node:
    while (source := viewed(node)) is not None:
        node = source
    return node


def set_views_apart(graph: Graph) -> set[Node]:
    """Repeat, at the graph's end, the views that have to be real. They compute nothing.

    Those are the results that show an input, or the same memory as another result.
    """
    output, copies = graph.output_node(), dict[Node, Node]()
    shown = Counter(map(root, output.all_input_nodes))

    def copy(node: Node) -> Node:
        if viewed(node) is not None and node not in copies:
            copies[node] = graph.node_copy(node, lambda x: copy(x) if x is viewed(node) else x)
        return copies.get(node, node)

    def real(node: Node) -> Node:
        return copy(node) if root(node).op == "placeholder" or shown[root(node)] > 1 else node

    with graph.inserting_before(output):
        output.args = map_arg(output.args, real)
    return set(copies.values())
