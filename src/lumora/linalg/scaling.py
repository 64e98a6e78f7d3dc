"""Scaling by the largest element, which keeps squares from overflowing or underflowing."""

import math
from typing import Any

from lumora import ops
from lumora.graph import primitives
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axes
from lumora.ops.lifting import as_call


def max_abs(x: Tensor, axis: Any) -> Tensor:
    """The largest absolute value along `axis`, which is kept. It is zero for no elements."""
    axes = as_axes("max_abs", axis, x.ndim)
    largest = ops.relu(Tensor(primitives.reduce("max", ops.abs(x).node, axes)))
    return ops.expand_dims(largest, axis=axes)


def safe_scale(x: Tensor, axis: Any) -> Tensor:
    """A divisor that brings `x` near one, so that its squares neither overflow nor vanish."""
    largest = max_abs(x, axis)
    return ops.where((largest > 0) & (largest < math.inf), largest, 1)


def l2_norm(x: Tensor, axis: Any) -> Tensor:
    """The Euclidean norm along `axis`, which is kept."""
    scale = safe_scale(x, axis)
    square = ops.sum(ops.square(x / scale), axis=axis, keepdims=True)
    return as_call(("length",), ops.sqrt(square), square) * scale
