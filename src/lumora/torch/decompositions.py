"""The decompositions by which PyTorch reduces a graph to operations that `aten/` translates.

They are PyTorch's own, corrected for half precision, and ours for the `_foreach_` operations that
optimisers use.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._prims_common import get_computation_dtype

from lumora.torch.aten.table import TABLE
from lumora.torch.tensors import DTYPES, TORCH_HALF_DTYPES, promoted_dtype, round_to_half

aten = torch.ops.aten
Decomposition = Callable[..., Any]

# The parameters that each kernel rounds, and the types for which it does so.
_ROUNDED_PARAMETERS = {
    aten.addmv.default: (("alpha", "beta"), TORCH_HALF_DTYPES),
    aten.addr.default: (("alpha", "beta"), TORCH_HALF_DTYPES),
    aten.huber_loss.default: (("delta",), (torch.bfloat16,)),
    aten.huber_loss_backward.default: (("delta",), TORCH_HALF_DTYPES),
    aten.index_add.default: (("alpha",), TORCH_HALF_DTYPES),
    aten.linspace.default: (("start", "end"), TORCH_HALF_DTYPES),
    aten.logspace.default: (("start", "end"), TORCH_HALF_DTYPES),
    aten.smooth_l1_loss.default: (("beta",), (torch.float16,)),
    aten.special_xlog1py.other_scalar: (("other",), TORCH_HALF_DTYPES),
    aten.special_xlog1py.self_scalar: (("self",), TORCH_HALF_DTYPES),
    aten.xlogy.Scalar_Other: (("other",), TORCH_HALF_DTYPES),
    aten.xlogy.Scalar_Self: (("self",), TORCH_HALF_DTYPES),
}


@cache
def decompositions() -> dict[Any, Decomposition]:
    """PyTorch's decomposition of each operation that has no translator, Core ATen or not."""
    known = {**decomposition_table, **core_aten_decompositions(), **_foreach_decompositions()}
    return {op: _match_half_rounding(op, f) for op, f in known.items() if str(op) not in TABLE}


@contextmanager
def corrected_kernels() -> Iterator[None]:
    """Replaces a wrong decomposition that PyTorch applies before it consults a back end's table."""
    operation, key = aten.multilabel_margin_loss_forward.default, torch._C.DispatchKey.Autograd
    try:
        with patch.dict(operation.py_kernels, {key: _multilabel_margin_loss}):
            operation._dispatch_cache.clear()
            yield
    finally:
        operation._dispatch_cache.clear()


def _multilabel_margin_loss(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """A row's labels end at its first negative one. PyTorch counts the rest as the class 0."""
    scores, labels = torch.atleast_1d(x), torch.atleast_1d(target)
    is_listed = (labels < 0).cumsum(-1) == 0
    labels = torch.where(is_listed, labels, 0)
    is_label = torch.zeros_like(labels).scatter_add(-1, labels, is_listed.long()) > 0
    margins = 1 - scores.gather(-1, labels)[..., None] + scores[..., None, :]
    is_counted = is_listed[..., None] & ~is_label[..., None, :] & (margins > 0)
    losses = torch.where(is_counted, margins, 0).sum((-2, -1)) / scores.shape[-1]
    loss = (torch.clone, torch.mean, torch.sum)[reduction](losses)  # As PyTorch numbers them.
    return loss, is_label.to(x.dtype).reshape(target.shape)


def _match_half_rounding(operation: Any, decomposition: Decomposition) -> Decomposition:
    """Makes a decomposition round scalars to float16 and bfloat16 as the eager kernel does.

    A decomposition upcasts all its operands to float32 at once. An eager kernel first rounds them
    to the result's type, and often its scalar parameters too.
    """
    if operation in _ROUNDED_PARAMETERS:
        return partial(_with_rounded_parameters, operation, decomposition)
    if operation is aten.logit.default:
        return partial(_logit, decomposition)
    if operation is aten.threshold_backward.default:
        return partial(_threshold_backward, decomposition)
    is_pointwise = torch.Tag.pointwise in getattr(operation, "tags", ())
    # The exponent of `ldexp` is a count, which never takes the type of the other operand.
    if (is_pointwise and operation is not aten.ldexp.Tensor) or operation is aten.dist.default:
        return partial(_with_promoted_operands, decomposition)
    return decomposition


def _is_numeric(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype != torch.bool


def _with_promoted_operands(decomposition: Decomposition, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in args if _is_numeric(x)]
    dtype = promoted_dtype(*tensors) if any(x.dtype in TORCH_HALF_DTYPES for x in tensors) else None
    if dtype in TORCH_HALF_DTYPES:
        args = tuple(x.to(dtype) if _is_numeric(x) else x for x in args)
    return decomposition(*args, **kwargs)


def _with_rounded_parameters(
    operation: Any, decomposition: Decomposition, *args: Any, **kwargs: Any
) -> Any:
    rounded, dtypes = _ROUNDED_PARAMETERS[operation]
    dtype = next((x.dtype for x in args if isinstance(x, torch.Tensor)), kwargs.get("dtype"))

    def convert(name: str, x: Any) -> Any:
        is_rounded = dtype in dtypes and name in rounded and isinstance(x, int | float)
        return round_to_half(x, DTYPES[dtype]) if is_rounded else x

    names = [argument.name for argument in operation._schema.arguments]
    keywords = {name: convert(name, x) for name, x in kwargs.items()}
    return decomposition(*map(convert, names, args), **keywords)


def _logit(decomposition: Decomposition, x: torch.Tensor, eps: float | None = None) -> torch.Tensor:
    """On the CPU every step is in the half type, so a tiny `eps` leaves the upper bound at 1."""
    if x.dtype not in TORCH_HALF_DTYPES or not x.is_cpu:
        return decomposition(x, eps)
    if eps is not None and eps >= 0:
        low = x.new_full((), eps)
        x = torch.where(x < low, low, torch.where(x > 1 - low, 1 - low, x))
    return torch.log(x / (1 - x))


def _threshold_backward(
    decomposition: Decomposition, gradient: Any, x: torch.Tensor, threshold: Any
) -> Any:
    """PyTorch's decomposition rounds `threshold` to a half, but its CPU kernel does not."""
    is_widened = x.dtype in TORCH_HALF_DTYPES and x.is_cpu and threshold != 0
    return decomposition(gradient, x.float() if is_widened else x, threshold)


def _add_scaled(term: Callable[..., Any], x: Any, a: Any, b: Any, value: Any = 1) -> torch.Tensor:
    """`addcmul` or `addcdiv`, with a `value` that may be a tensor. Halves are rounded only once."""
    dtype = promoted_dtype(x, a, b)
    x, a, b = (y.to(dtype).to(get_computation_dtype(dtype)) for y in (x, a, b))
    return (x + term(a, b, value)).to(dtype)


_SAME_NAME = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf
erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt
sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_FOREACH_FUNCTIONS: dict[str, Any] = {name: getattr(torch, name) for name in _SAME_NAME.split()}
_FOREACH_FUNCTIONS |= {
    "addcdiv": partial(_add_scaled, lambda a, b, value: value * a / b),
    "addcmul": partial(_add_scaled, lambda a, b, value: value * a * b),
    "copy": aten.copy.default,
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
    return [_FOREACH_FUNCTIONS[name](*row, **kwargs) for row in zip(*columns, strict=True)]


def _foreach_decompositions() -> dict[Any, Decomposition]:
    """One operation for each tensor. That costs nothing, since a graph runs in one launch."""
    packets = {name: getattr(aten, f"_foreach_{name}") for name in _FOREACH_FUNCTIONS}
    return {
        getattr(packet, overload): partial(_for_each, name)
        for name, packet in packets.items()
        for overload in packet.overloads()
        if not overload.endswith("out")
    }
