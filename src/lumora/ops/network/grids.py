"""`grid_sample`: interpolation of `[batch, channels, *space]` at arbitrary points."""

from lumora import ops
from lumora.graph import require
from lumora.graph.index import Index
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.lifting import floating
from lumora.ops.network.filters import RADII, clamped_index, filter_weights, is_inside, taps_around
from lumora.ops.network.windows import check_choice, spatial
from lumora.ops.promotion import Operand, as_type
from lumora.ops.views import on_axis


@floating
def grid_sample(
    x: Tensor,
    grid: Operand,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`x` at the points `grid[batch, *outputs]`: coordinates from -1 to 1, last axis first."""
    name = "grid_sample"
    x, grid = spatial(name, x), as_type(name, grid, x.dtype)
    check_choice(name, "mode", mode, ("nearest", *RADII))
    check_choice(name, "padding", padding, ("zeros", "border", "reflection"))
    batch, _, *space = x.shape
    fits = grid.ndim > 1 and (grid.shape[0], grid.shape[-1]) == (batch, len(space))
    check(fits, f"{name}: {x.shape} needs a grid [{batch}, ..., {len(space)}], not {grid.shape}")

    # Each spatial axis has its own axis of taps, after those of the points.
    points = grid.ndim - 1
    rank = points + len(space)
    indices, inside = [on_axis(ops.arange(batch), 0, rank)], ops.asarray(True)
    weights = ops.ones((), x.dtype)
    for axis, size in enumerate(space):
        require(size - 1, f"{name}: the space of {x.shape} is empty")
        unit = (grid[..., -1 - axis] + 1) / 2
        positions = unit * (size - 1) if align_corners else unit * size - 0.5
        positions = positions.reshape(*positions.shape, *[1] * axis)
        if mode != "cubic":
            positions = _apply_padding(positions, size, padding, align_corners)
        if mode == "nearest":
            taps = ops.round(positions)[..., None]
        else:
            taps = taps_around(positions, RADII[mode])
            weights = weights * on_axis(filter_weights(mode, taps - positions[..., None]), 0, rank)
        if mode == "cubic":
            taps = _apply_padding(taps, size, padding, align_corners)
        indices.append(on_axis(clamped_index(taps, size), 0, rank))
        inside = inside & on_axis(is_inside(taps, size), 0, rank)

    samples = ops.where(inside[..., None], ops.moveaxis(x, 1, -1)[tuple(indices)], 0)
    total = ops.sum(samples * weights[..., None], axis=tuple(range(points, rank)))
    return ops.moveaxis(total, -1, 1)


def _apply_padding(positions: Tensor, size: Index, padding: str, align_corners: bool) -> Tensor:
    """`positions` clamped or reflected into the axis, as `padding` asks."""
    if padding == "zeros":
        return positions
    if padding == "reflection":
        # The mirrors are the centres of the end samples, or else their outer edges.
        first, span = (0, size - 1) if align_corners else (-0.5, size)
        length = ops.maximum(ops.asarray(span, dtype=positions.dtype), 1)
        folded = ops.abs(positions - first) % (2 * length)
        positions = ops.where(folded > length, 2 * length - folded, folded) + first
    return ops.clip(positions, 0, size - 1)
