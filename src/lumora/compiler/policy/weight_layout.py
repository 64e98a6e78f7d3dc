"""The heuristic that picks one layout for each weight, from the way that kernels read it."""

from collections.abc import Iterable
from itertools import takewhile

from lumora.compiler.fusion.regions import FusionGroup
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.ir.dot_matching import match_dot
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.windows import has_windows
from lumora.compiler.target import Target
from lumora.graph import index as ix
from lumora.graph.node import Node


def choose_panels(groups: Iterable[FusionGroup], target: Target) -> dict[Node, Panel]:
    """A weight that is summed over is cut into panels along an axis that the sum keeps.

    A vector of results then reads neighbouring elements, and each panel is read from end to end.
    If kernels disagree, the last one wins. Within a kernel, the innermost sum does.
    """
    panels: dict[Node, Panel] = {}
    for group in groups:
        node_of = dict(zip(group.region.buffers, group.nodes, strict=True))
        for total in reversed([x for x in group.region.exprs if x.op == "sum"]):
            dot = match_dot(total, target.dots)
            if not dot and total.args[0].op != "mul":
                continue
            for load in reversed([x for x in ex.walk(total.args) if x.op == "load"]):
                width = target.panel
                axis = _panel_axis(load, total, group.region.axes, width)
                if axis is None and not dot and has_windows(group.region):
                    axis, width = _narrow_panel(load, total, target.panel)
                if axis is not None:
                    group_size, stacked = dot.dot.group if dot else 1, _gathered_axes(load, axis)
                    panels[node_of[load.attr.buffer]] = Panel(axis, width, group_size, stacked)
    return panels


def _gathered_axes(load: Expr, limit: int) -> int:
    """How many leading axes are indexed by data. The matrix that they pick is then one stream."""
    return sum(1 for _ in takewhile(lambda i: ex.loaded_values((i,)), load.attr.at[:limit]))


def _panel_axis(load: Expr, total: Expr, output_axes: Axes, width: int) -> int | None:
    """The axis of a weight along which the sum has at least a panel's worth of results."""
    if load.attr.buffer.scope != "weight" or load.free.isdisjoint(total.attr):
        return None
    candidates = []
    for weight_axis, position in enumerate(load.attr.at):
        terms, start = ix.parts(position)
        is_aligned = start % width == 0 and all(n == 1 or n % width == 0 for _, n in terms)
        if is_aligned and ix.free(position) <= total.free:
            contiguous = [x for x, step in terms if step == 1 and isinstance(x, Axis)]
            candidates += [
                (x in output_axes, weight_axis) for x in contiguous if x.high + 1 >= width
            ]
    return max(candidates)[1] if candidates else None


def _narrow_panel(load: Expr, total: Expr, width: int) -> tuple[int | None, int]:
    """Filters that are few, or in groups that panels would cut, get one panel for each group."""
    if load.attr.buffer.scope == "weight" and not load.free.isdisjoint(total.attr):
        for weight_axis, position in enumerate(load.attr.at):
            terms, start = ix.parts(position)
            lengths = [x.high + 1 for x, step in terms if step == 1]
            if lengths and not start and ix.free(position) <= total.free:
                return weight_axis, lengths[0]
    return None, width
