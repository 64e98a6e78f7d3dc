"""PyTorch's tensors, types and layouts, as Lumora has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import lumora as lm

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NAMES = ["bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64"]
DTYPES = {getattr(torch, name): getattr(lm, name) for name in _NAMES}
HALVES = (lm.float16, lm.bfloat16)


def rounded_number(x: float, half: Any) -> float:
    """`x` as a half holds it. PyTorch converts by way of float32."""
    with np.errstate(over="ignore"):
        return float(np.float32(x).astype(half))


def hint(size: Any) -> int:
    """A size as it was when the graph was traced. One that depends on data counts as 2."""
    found = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if found is None else int(found)


def memory_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the slowest to the fastest, if the elements fill their memory just once."""
    sizes, strides = [*map(hint, example.shape)], [*map(hint, example.stride())]
    long = [axis for axis, size in enumerate(sizes) if size > 1]
    moved = dict(zip(long, sorted(long, key=lambda axis: -strides[axis]), strict=True))
    order, filled = tuple(moved.get(axis, axis) for axis in range(len(sizes))), 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != filled:
            return None
        filled *= sizes[axis]
    return order


def permutation(example: Any) -> tuple[int, ...]:
    """What makes a transposed or channels-last tensor row-major. Empty if nothing needs to move."""
    order = memory_order(example) if isinstance(example, torch.Tensor) else None
    return order if order and list(order) != sorted(order) else ()


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
