"""Decomposes the `_foreach_` operations, which optimisers use, into one operation for each tensor.

That costs nothing, since Lumora runs a whole graph in one launch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import get_computation_dtype

from lumora.torch.tensors import promoted_dtype


def _add_scaled(term: Callable[..., Any], x: Any, a: Any, b: Any, value: Any = 1) -> torch.Tensor:
    """`addcmul` or `addcdiv`, with a `value` that may be a tensor. Halves are rounded only once."""
    dtype = promoted_dtype(x, a, b)
    x, a, b = (y.to(dtype).to(get_computation_dtype(dtype)) for y in (x, a, b))
    return (x + term(a, b, value)).to(dtype)


_SAME_NAME = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf
erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt
sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_FUNCTIONS: dict[str, Any] = {name: getattr(torch, name) for name in _SAME_NAME.split()}
_FUNCTIONS |= {
    "addcdiv": partial(_add_scaled, lambda a, b, value: value * a / b),
    "addcmul": partial(_add_scaled, lambda a, b, value: value * a * b),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Applies an operation across lists of tensors. An argument that is not a list is repeated."""
    if name.startswith("addc") and isinstance(args[-1], torch.Tensor):
        args = (*args[:-1], args[-1].unbind())  # It has a factor for each tensor.
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in args]
    return [_FUNCTIONS[name](*row, **kwargs) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    packets = {name: getattr(torch.ops.aten, f"_foreach_{name}") for name in _FUNCTIONS}
    return {
        getattr(packet, overload): partial(_for_each, name)
        for name, packet in packets.items()
        for overload in packet.overloads()
        if not overload.endswith("out")
    }
