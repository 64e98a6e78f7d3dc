"""One layout for each weight, chosen before the schedules from the way that regions read it."""

from collections.abc import Iterable

import numpy as np

from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.node import Node
from lumora.kernel.schedule import Target
from lumora.rewrite import expr as ex
from lumora.rewrite.regions import Built


def choose_panels(regions: Iterable[Built], target: Target) -> dict[Node, tuple[int, int]]:
    """A weight that is summed over is cut into panels along an axis that the sum keeps.

    Vectors of results can then be loaded as they lie, and each panel is read from end to end.
    """
    panels: dict[Node, tuple[int, int]] = {}
    for region, operands, _ in regions:
        nodes = dict(zip(region.buffers, operands, strict=True))
        sums = [x for x in region.exprs if x.op == "sum" and x.args[0].op == "mul"]
        for total, x in ((total, x) for total in sums for x in ex.walk(total.args)):
            if x.op != "load" or x.attr.buffer.scope != "weight" or x.free.isdisjoint(total.attr):
                continue
            for axis, position in enumerate(x.attr.at):
                runs = [a for a, step in ix.parts(position)[0] if step == 1 and a in total.free]
                kept = ix.free(position) <= total.free and _is_long(runs, target)
                if kept and ix.parts(position)[1] % target.panel == 0:
                    panels[nodes[x.attr.buffer]] = axis, target.panel
    return panels


def _is_long(runs: list[ix.Atom], target: Target) -> bool:
    return any(isinstance(atom, ex.Axis) and atom.high + 1 >= target.panel for atom in runs)


def pack(array: Array, panel: tuple[int, int] | None, out: Array) -> None:
    """Fill `out`, which is zeroed and has the buffer's stored shape, from `array`."""
    if panel is None:
        out[...] = array
        return
    axis, width = panel
    # As integers, NumPy copies every type at the same speed.
    rows = np.moveaxis(array.view(f"u{array.itemsize}"), axis, -1)
    for i, packed in enumerate(out.view(rows.dtype)):
        part = rows[..., i * width : (i + 1) * width]
        packed[..., : part.shape[-1]] = part
