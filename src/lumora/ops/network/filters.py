"""Which samples an interpolation reads around a position, and how much each counts."""

from lumora import ops
from lumora.graph import dtypes
from lumora.graph.index import Index
from lumora.graph.tensor import Tensor
from lumora.ops.lifting import cast

# How far from a position each filter reaches, in samples.
RADII = {"linear": 1, "cubic": 2}
CUBIC_COEFFICIENT = -0.75


def taps_around(positions: Tensor, reach: int) -> Tensor:
    """The whole numbers within `reach` of each position, along a new last axis."""
    return ops.floor(positions)[..., None] + ops.arange(1 - reach, 1 + reach, dtype=positions.dtype)


def filter_weights(mode: str, offsets: Tensor, coefficient: float = CUBIC_COEFFICIENT) -> Tensor:
    """A triangle, or Keys's cubic, whose slope at a distance of one is `coefficient`."""
    distance = ops.abs(offsets)
    if mode == "linear":
        return ops.relu(1 - distance)
    near = (distance - 1) * (((coefficient + 2) * distance - 1) * distance - 1)
    far = coefficient * (distance - 1) * ops.square(ops.relu(2 - distance))
    return ops.where(distance < 1, near, far)


def is_inside(positions: Tensor, size: Index) -> Tensor:
    return (positions >= 0) & (positions <= size - 1)


def clamped_index(taps: Tensor, size: Index) -> Tensor:
    """The nearest index within `size`. A NaN reads the first sample."""
    return cast(ops.where(taps > 0, ops.where(taps < size, taps, size - 1), 0), dtypes.int64)
