"""Makes PyTorch's decompositions treat scalars beside float16 and bfloat16 as its kernels do.

A decomposition widens all its operands to float32 at once. A kernel first rounds them to the
result's type, and often its settings too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from lumora.torch.tensors import DTYPES, rounded_number

aten = torch.ops.aten
Rule = Callable[..., Any]

_HALVES = (torch.float16, torch.bfloat16)
# The settings that each kernel rounds, and the types for which it does so.
_ROUNDED_SETTINGS = {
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


def for_halves(operation: Any, rule: Rule) -> Rule:
    """The decomposition `rule`, with the same meaning for every other type."""
    if operation in _ROUNDED_SETTINGS:
        return partial(_with_rounded_settings, operation, rule)
    if operation is aten.logit.default:
        return partial(_logit, rule)
    if operation is aten.threshold_backward.default:
        return partial(_threshold_gradient, rule)
    is_pointwise = torch.Tag.pointwise in getattr(operation, "tags", ())
    # The exponent of `ldexp` is a count, which never takes the type of the other operand.
    if (is_pointwise and operation is not aten.ldexp.Tensor) or operation is aten.dist.default:
        return partial(_with_promoted_operands, rule)
    return rule


def _is_numeric(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype != torch.bool


def _with_promoted_operands(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in args if _is_numeric(x)]
    if any(x.dtype in _HALVES for x in tensors):
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
        dtype = elementwise_dtypes(*tensors, type_promotion_kind=kind)[1]
        if dtype in _HALVES:
            args = tuple(x.to(dtype) if _is_numeric(x) else x for x in args)
    return rule(*args, **kwargs)


def _with_rounded_settings(operation: Any, rule: Rule, *args: Any, **kwargs: Any) -> Any:
    settings, dtypes = _ROUNDED_SETTINGS[operation]
    dtype = next((x.dtype for x in args if isinstance(x, torch.Tensor)), kwargs.get("dtype"))

    def convert(name: str, x: Any) -> Any:
        is_rounded = dtype in dtypes and name in settings and isinstance(x, int | float)
        return rounded_number(x, DTYPES[dtype]) if is_rounded else x

    names = [argument.name for argument in operation._schema.arguments]
    return rule(*map(convert, names, args), **{k: convert(k, x) for k, x in kwargs.items()})


def _logit(rule: Rule, x: torch.Tensor, eps: float | None = None) -> torch.Tensor:
    """On the CPU every step is in the half type, so a tiny `eps` leaves the upper bound at 1."""
    if x.dtype not in _HALVES or not x.is_cpu:
        return rule(x, eps)
    if eps is not None and eps >= 0:
        low = x.new_full((), eps)
        x = torch.where(x < low, low, torch.where(x > 1 - low, 1 - low, x))
    return torch.log(x / (1 - x))


def _threshold_gradient(rule: Rule, gradient: Any, x: torch.Tensor, threshold: Any) -> Any:
    """Here it is the other way round: the decomposition rounds, and the CPU's kernel does not."""
    is_widened = x.dtype in _HALVES and x.is_cpu and threshold != 0
    return rule(gradient, x.float() if is_widened else x, threshold)
