"""`ctc_loss` as two custom operations whose shapes do not depend on the lengths.

PyTorch's own operation reads the lengths to size its workspace, so it cannot be traced.
`aten/ctc.py` translates the two operations.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lumora.torch.tensors import TORCH_HALF_DTYPES
from lumora.torch.traceable import reduced, require

_OPERANDS = "Tensor log_probs, Tensor labels, Tensor frames, Tensor lengths, int blank"
_LIBRARY = torch.library.Library("lumora", "FRAGMENT")
_LIBRARY.define(f"ctc_loss({_OPERANDS}, bool zero_infinity) -> (Tensor, Tensor)")
_LIBRARY.define(f"ctc_loss_gradient({_OPERANDS}, Tensor losses, Tensor alpha) -> Tensor")


def _loss_shapes(log_probs: Tensor, labels: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    time, batch, states = *log_probs.shape[:2], 2 * labels.shape[1] + 1
    return log_probs.new_empty(batch), log_probs.new_empty(time, batch, states)


def _gradient_shape(log_probs: Tensor, *_: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.blank, ctx.zero_infinity = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Any) -> Any:
    *operands, losses, alpha = ctx.saved_tensors
    found = torch.ops.lumora.ctc_loss_gradient(*operands, ctx.blank, losses, alpha)
    is_used = torch.arange(found.shape[0], device=found.device)[:, None] < operands[2]
    if ctx.zero_infinity:
        is_used = is_used & (losses != torch.inf)
    return torch.where(is_used[..., None], found * gradient[:, None], 0), *[None] * 5


torch.library.register_fake("lumora::ctc_loss", _loss_shapes, lib=_LIBRARY)
torch.library.register_fake("lumora::ctc_loss_gradient", _gradient_shape, lib=_LIBRARY)
torch.library.register_autograd("lumora::ctc_loss", _backward, setup_context=_save, lib=_LIBRARY)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """As `torch.nn.functional.ctc_loss`."""
    if log_probs.ndim not in (2, 3) or targets.ndim not in (1, 2) or not log_probs.numel():
        raise RuntimeError("ctc_loss needs nonempty log_probs of 2 or 3 axes, targets of 1 or 2")
    x = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    if x.dtype in TORCH_HALF_DTYPES and torch.is_autocast_enabled(x.device.type):
        x = x.float()
    if x.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss takes float32 or float64, not {x.dtype}")
    if not 0 <= blank < x.shape[2]:
        raise RuntimeError("ctc_loss: blank is not one of the classes")
    frames, lengths = _lengths(input_lengths, x), _lengths(target_lengths, x)
    require(frames <= x.shape[0], "ctc_loss: an input length is longer than log_probs")
    labels = _padded(targets.to(x.device, torch.int64), lengths, x.shape[0])
    losses, _ = torch.ops.lumora.ctc_loss(x, labels, frames, lengths, blank, zero_infinity)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == "mean":
        losses = losses / lengths.clamp_min(1)
    return reduced(losses if log_probs.ndim == 3 else losses[0], reduction)


def numbered_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    """As `torch.ctc_loss`, whose `reduction` is an integer."""
    name = ("none", "mean", "sum")[reduction]
    return ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, name, zero_infinity)


def _lengths(given: Tensor | Sequence[int], log_probs: Tensor) -> Tensor:
    lengths = given if isinstance(given, Tensor) else torch.tensor(given)
    if lengths.is_floating_point() or lengths.numel() != log_probs.shape[1]:
        raise RuntimeError("ctc_loss: lengths must be integers, one for each sequence")
    lengths = lengths.reshape(-1).to(log_probs.device, torch.int64)
    require(lengths >= 0, "ctc_loss: a length is negative")
    return lengths


def _padded(targets: Tensor, lengths: Tensor, time: int) -> Tensor:
    """A row of labels for each sequence. What follows a row's length is never read."""
    if targets.ndim == 2:
        if targets.shape[0] != lengths.shape[0]:
            raise RuntimeError("ctc_loss: padded targets must have a row for each sequence")
        require(lengths <= targets.shape[1], "ctc_loss: a target length is longer than its row")
        return targets
    total = targets.shape[0]
    require(lengths.sum() == total, "ctc_loss: target lengths do not add up to the targets' size")
    # More labels than frames cannot be aligned, so the loss is infinite whatever they are.
    offsets = torch.arange(torch.sym_min(total, time), device=targets.device)
    return targets[((lengths.cumsum(0) - lengths)[:, None] + offsets).clamp(0, total - 1)]
