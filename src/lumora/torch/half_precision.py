"""Makes PyTorch's decompositions round scalars to float16 and bfloat16 as its eager kernels do.

A decomposition upcasts all its operands to float32 at once. An eager kernel first rounds them to
the result's type, and often its scalar parameters too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lumora.torch.tensors import DTYPES, promoted_dtype, round_to_half

aten = torch.ops.aten
Decomposition = Callable[..., Any]

_HALVES = (torch.float16, torch.bfloat16)
# The parameters that each kernel rounds, and the types for which it does so.
_ROUNDED_PARAMETERS = {
    aten.addmv.default: (("alpha", "beta"), _HALVES),
    aten.addr.default: (("alpha", "beta"), _HALVES),
    aten.huber_loss.default: (("delta",), (torch.bfloat16,)),
    aten.huber_loss_backward.default: (("delta",), _HALVES),
    aten.index_add.default: (("alpha",), _HALVES),
    aten.linspace.default: (("start", "end"), _HALVES),
    aten.logspace.default: (("start", "end"), _HALVES),
    aten.smooth_l1_loss.default: (("beta",), (torch.float16,)),
    aten.special_xlog1py.other_scalar: (("other",), _HALVES),
    aten.special_xlog1py.self_scalar: (("self",), _HALVES),
    aten.xlogy.Scalar_Other: (("other",), _HALVES),
    aten.xlogy.Scalar_Self: (("self",), _HALVES),
}


def match_half_rounding(operation: Any, decomposition: Decomposition) -> Decomposition:
    """Wraps a decomposition where that is needed. Other types behave as before."""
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
    dtype = promoted_dtype(*tensors) if any(x.dtype in _HALVES for x in tensors) else None
    if dtype in _HALVES:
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
    if x.dtype not in _HALVES or not x.is_cpu:
        return decomposition(x, eps)
    if eps is not None and eps >= 0:
        low = x.new_full((), eps)
        x = torch.where(x < low, low, torch.where(x > 1 - low, 1 - low, x))
    return torch.log(x / (1 - x))


def _threshold_backward(
    decomposition: Decomposition, gradient: Any, x: torch.Tensor, threshold: Any
) -> Any:
    """The opposite case: the decomposition rounds `threshold`, and the CPU's kernel does not."""
    is_widened = x.dtype in _HALVES and x.is_cpu and threshold != 0
    return decomposition(gradient, x.float() if is_widened else x, threshold)
