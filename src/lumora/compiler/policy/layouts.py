"""Which axes of which intermediates are worth pricing as the innermost one."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from lumora.compiler.fusion.regions import FusionGroup
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.windows import window_taps
from lumora.graph import index as ix
from lumora.graph.node import Node

Dimension = tuple[Node, int]
MAX_SMALL_FILTER = 48  # A filter of so few elements has no axis that could fill a vector.


def channel_axes(groups: Iterable[FusionGroup], tables: frozenset[Node]) -> dict[Node, set[int]]:
    """The axes that index the filters of a windowed product, and all that run alongside those.

    Vectors along such an axis never meet a window's edge or stride. `tables` were laid out by a
    law. In those with more than two axes, the last is the channel axis.
    """
    neighbours: dict[Dimension, list[list[Dimension]]] = defaultdict(list)
    found: list[Dimension] = []
    for group in groups:
        node_of = dict(zip(group.region.buffers, group.nodes, strict=True))
        indexed: dict[Axis, list[Dimension]] = defaultdict(list)
        for x in (x for x in group.region.exprs if x.op == "load"):
            for i, position in enumerate(x.attr.at):
                for axis, step in ix.parts(position)[0]:
                    if isinstance(axis, Axis) and step == 1:
                        indexed[axis].append((node_of[x.attr.buffer], i))
        taps = window_taps(group.region)
        if own := tables.intersection(group.nodes):
            last = {(node, len(node.shape) - 1) for node in own if len(node.shape) > 2}
            found += [x for xs in indexed.values() if not last.isdisjoint(xs) for x in xs]
            continue
        for dimensions in indexed.values():
            for dimension in dimensions:
                neighbours[dimension].append(dimensions)
        for total in (x for x in group.region.exprs if x.op == "sum" and x.args[0].op == "mul"):
            filters = min(total.args[0].args, key=partial(_kept_axes, total=total))
            is_large = ex.volume(ex.axes_of(filters)) > MAX_SMALL_FILTER
            if is_large and (taps or _kept_axes(total, total) > 2):
                # A depthwise convolution sums no channels.
                channels = ((ex.axes_of(filters) - {*total.attr}) | {total.attr[0]}) - taps
                found += [x for axis in channels for x in indexed[axis]]
    axes: dict[Node, set[int]] = defaultdict(set)
    while found:
        node, i = found.pop()
        if i not in axes[node]:
            axes[node].add(i)
            found += [x for dimensions in neighbours[node, i] for x in dimensions]
    return {node: own for node, own in axes.items() if node not in tables}


def _kept_axes(x: Expr, total: Expr) -> int:
    return len(ex.axes_of(x) - {*total.attr})
