"""Repeats a segment's call on CPU tensors by their addresses, with no conversion of any tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, call
from typing import Any

import numpy as np
import torch

# These skip PyTorch's dispatcher, which costs more than a small program. Inductor uses them too.
from torch._C._dynamo.guards import _empty_strided_cpu, _reinterpret_tensor  # type: ignore[attr-defined]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_address_of, _strides_of = torch.Tensor.data_ptr, torch.Tensor.stride
_memory_of = attrgetter("nbytes", "dtype", "is_cpu")


def is_plain_tensor(x: Any) -> bool:
    """Whether `x` is an ordinary tensor. A subclass may interpret its memory differently."""
    return type(x) in _PLAIN_TYPES


def is_addressable(x: Any, order: tuple[int, ...]) -> bool:
    """Whether `x` is a CPU tensor that has elements, and is contiguous with its axes in `order`."""
    if not (is_plain_tensor(x) and x.is_cpu and x.numel()):
        return False
    return bool((x.detach().permute(order) if order else x).is_contiguous())


class DirectCall:
    """A program at one set of sizes, for tensors that are laid out as `operands` and `results` are.

    `raw` comes from `raw_call`. The program returns `results`, then `check_count` booleans.
    """

    def __init__(
        self,
        raw: Any,
        operands: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        check_count: int,
    ) -> None:
        self._launch, self._check_count = raw.launch, check_count
        self._strides, self._memory = [*map(_strides_of, operands)], [*map(_memory_of, operands)]
        self._allocators = [*map(_allocator, results, raw.allocators)]
        self._allocators += [partial(_empty_strided_cpu, (), (), torch.bool)] * check_count

    def run(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """The results, or None if an ordinary call must copy an operand or explain an error."""
        # Dynamo's guards are not enough: they may skip parameters, and never see saved tensors.
        if [*map(_strides_of, operands)] != self._strides:
            return None
        if [*map(_memory_of, operands)] != self._memory:
            return None
        results = [*map(call, self._allocators)]
        if self._launch(*map(_address_of, (*results, *operands))):
            return None
        if self._check_count:
            return results[: -self._check_count] if all(results[-self._check_count :]) else None
        return results


def _allocator(like: torch.Tensor, reuse: Callable[[], Any] | None) -> Callable[[], torch.Tensor]:
    """A function that gives a new tensor like this one, in the memory from `reuse` if it can."""
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    if reuse is None:
        return partial(_empty_strided_cpu, shape, strides, dtype)

    def allocate() -> torch.Tensor:
        flat = torch.frombuffer(reuse().view(np.uint8), dtype=dtype)
        tensor: torch.Tensor = _reinterpret_tensor(flat, shape, strides, 0)
        return tensor

    return allocate
