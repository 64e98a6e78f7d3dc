"""Converts PyTorch's dtypes, size hints and memory layouts to what Lumora needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

import lumora as lm

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NAMES = ["bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64"]
DTYPES = {getattr(torch, name): getattr(lm, name) for name in _NAMES}
HALF_DTYPES = (lm.float16, lm.bfloat16)
TORCH_HALF_DTYPES = (torch.float16, torch.bfloat16)
MAX_SIZE = 1 << 30  # The largest bound of a `Dim`. A larger one in PyTorch means unbounded.
UNKNOWN_SIZE = 2  # A guess for a size that depends on data. 0 and 1 would be special cases.


def promoted_dtype(*operands: Any) -> torch.dtype:
    """The result type of an elementwise operation on these operands, by PyTorch's rules."""
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def round_to_half(x: float, half: Any) -> float:
    """Rounds a number to float16 or bfloat16 by way of float32, as PyTorch does."""
    with np.errstate(over="ignore"):
        return float(np.float32(x).astype(half))


def size_hint(size: Any) -> int:
    """The value that a size had when the graph was traced."""
    found = size.node.hint if isinstance(size, torch.SymInt) else size
    return UNKNOWN_SIZE if found is None else int(found)


def memory_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the largest stride to the smallest. None if memory has gaps or overlaps."""
    sizes, strides = [*map(size_hint, example.shape)], [*map(size_hint, example.stride())]
    # An axis of size 1 has an arbitrary stride, so it stays where it is.
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    moved = dict(zip(long_axes, sorted(long_axes, key=lambda axis: -strides[axis]), strict=True))
    order, expected_stride = tuple(moved.get(axis, axis) for axis in range(len(sizes))), 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != expected_stride:
            return None
        expected_stride *= sizes[axis]
    return order


def to_row_major(example: Any) -> tuple[int, ...]:
    """The permutation that makes a transposed or channels-last tensor contiguous, or else `()`."""
    order = memory_order(example) if isinstance(example, torch.Tensor) else None
    return order if order and list(order) != sorted(order) else ()


def inverse_permutation(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
