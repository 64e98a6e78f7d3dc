"""Packs a weight's values into the panels of its layout: see `Panel` in `buffers.py`."""

import numpy as np

from lumora.compiler.ir.buffers import Panel
from lumora.graph.dtypes import Array


def pack(array: Array, panel: Panel | None, out: Array) -> None:
    """Fill `out`, which is zeroed and has the buffer's stored shape, from `array`."""
    if panel is None:
        out[...] = array
        return
    axis, width, group, stacked = panel
    if stacked:
        for matrix, packed in zip(array, out, strict=True):
            pack(matrix, Panel(axis - 1, width, group, stacked - 1), packed)
        return
    # As integers, NumPy copies every type at the same speed.
    rows = np.moveaxis(array.view(f"u{array.itemsize}"), axis, 0)
    for i, packed in enumerate(out.view(rows.dtype)):
        part = rows[i * width : (i + 1) * width]
        if group == 1:
            packed[..., : len(part)] = np.moveaxis(part, 0, -1)
            continue
        part = np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, -part.shape[-1] % group)])
        packed[..., : len(part), :] = np.moveaxis(part.reshape(*part.shape[:-1], -1, group), 0, -2)
