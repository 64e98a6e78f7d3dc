"""One layout for each weight, chosen before the schedules from the way that regions read it."""

from collections.abc import Iterable

import numpy as np

from lumora.compiler.fusion.regions import FusionGroup
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr, Panel
from lumora.compiler.target import Target
from lumora.compiler.tiling.instructions import match
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.node import Node


def choose_panels(regions: Iterable[FusionGroup], target: Target) -> dict[Node, Panel]:
    """A weight that is summed over is cut into panels along an axis that the sum keeps.

    Vectors of results can then be loaded as they lie, and each panel is read from end to end.
    """
    panels: dict[Node, Panel] = {}
    for region, operands, *_ in regions:
        nodes, found = dict(zip(region.buffers, operands, strict=True)), dict[Node, Panel]()
        for total in (x for x in region.exprs if x.op == "sum"):  # Inner sums first.
            matched = match(total, target.dots)
            for x in ex.walk(total.args) if matched or total.args[0].op == "mul" else ():
                if x.op == "load" and (axis := _kept_axis(x, total, region.axes, target)) >= 0:
                    group = matched.dot.group if matched else 1
                    found.setdefault(nodes[x.attr.buffer], (axis, target.panel, group))
        panels |= found
    return panels


def _kept_axis(x: Expr, total: Expr, outputs: tuple[Axis, ...], target: Target) -> int:
    """The axis of a weight along which the sum has many results side by side, or -1."""
    if x.attr.buffer.scope != "weight" or x.free.isdisjoint(total.attr):
        return -1
    found = [(False, -1)]
    for axis, position in enumerate(x.attr.at):
        terms, start = ix.parts(position)
        runs = [a for a, step in terms if step == 1 and a.high + 1 >= target.panel]
        if start % target.panel == 0 and ix.free(position) <= total.free:
            found += [(a in outputs, axis) for a in runs if isinstance(a, Axis)]
    return max(found)[1]


def pack(array: Array, panel: Panel | None, out: Array) -> None:
    """Fill `out`, which is zeroed and has the buffer's stored shape, from `array`."""
    if panel is None:
        out[...] = array
        return
    axis, width, group = panel
    # As integers, NumPy copies every type at the same speed.
    rows = np.moveaxis(array.view(f"u{array.itemsize}"), axis, 0)
    for i, packed in enumerate(out.view(rows.dtype)):
        part = rows[i * width : (i + 1) * width]
        if group == 1:
            packed[..., : len(part)] = np.moveaxis(part, 0, -1)
            continue
        part = np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, -part.shape[-1] % group)])
        packed[..., : len(part), :] = np.moveaxis(part.reshape(*part.shape[:-1], -1, group), 0, -2)
