"""Equivalents of the parts of `torch.nn` that read a tensor's values in Python.

`substitution.py` has them traced in place of the originals, so they keep the same parameter names.
A check of values becomes an assertion in the graph.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.adaptive import _ASMoutput
from torch.nn.modules.batchnorm import _BatchNorm

from lumora.torch.aten.table import VALUE_ERROR

_batch_norm, _sync_batch_norm = _BatchNorm.forward, nn.SyncBatchNorm.forward
_transformer_encoder = nn.TransformerEncoder.forward


def require(condition: Tensor, problem: str) -> None:
    """Makes each call of the graph raise unless all of `condition` is true."""
    torch._assert_async(condition.all(), problem)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"there is no reduction {reduction!r}: choose from none, mean, sum")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def causal_hint(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """PyTorch compares the mask with a causal one, only to choose a kernel of the same result."""
    return is_causal is True


def transformer_encoder(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Turns `mask_check` on, which stops a traced encoder from using nested tensors."""
    if getattr(self, "mask_check", True):
        return _transformer_encoder(self, *args, **kwargs)
    self.mask_check = True
    try:
        return _transformer_encoder(self, *args, **kwargs)
    finally:
        self.mask_check = False


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    variance = var if isinstance(var, Tensor) else torch.ones_like(input) * var
    require(~(variance < 0), VALUE_ERROR + "var has negative entries")
    if variance.ndim == input.ndim - 1 and variance.shape == input.shape[:-1]:
        variance = variance[..., None]
    elif variance.shape != input.shape:
        others = [n for n, size in zip(variance.shape, input.shape, strict=False) if n != size]
        if variance.ndim != input.ndim or sum(others) != 1:
            raise ValueError("var must have the input's shape, except for one axis of size 1")
    # The clamp changes the value, but the gradient passes straight through it.
    floored = variance.detach().clamp_min(eps) + (variance - variance.detach())
    variance = torch.where(variance < eps, floored, variance)
    losses = (variance.log() + (input - target).square() / variance) / 2
    return reduced(losses + math.log(math.tau) / 2 if full else losses, reduction)


def adaptive_softmax_loss(self: Any, input_: Tensor, target_: Tensor) -> Any:
    """Every cluster sees every row, so that no size depends on the targets."""
    if target_.ndim > 1 or input_.shape[:-1] != target_.shape:
        raise RuntimeError("the input must be one row or a batch of rows, with a target for each")
    last = self.n_classes - 1
    require((target_ >= 0) & (target_ <= last), f"Target values should be in [0, {last}]")

    def log_prob_of(logits: Tensor, classes: Tensor) -> Tensor:
        classes = classes.clamp(0, logits.shape[-1] - 1)[..., None]
        return logits.log_softmax(-1).gather(-1, classes)[..., 0]

    head_class, within_cluster = target_, input_.new_zeros(target_.shape)
    for i, cluster in enumerate(self.tail):
        start = self.cutoffs[i]
        found = log_prob_of(cluster(input_), target_ - start)
        within_cluster = torch.where(target_ >= start, found, within_cluster)
        head_class = torch.where(target_ >= start, self.shortlist_size + i, head_class)
    output = within_cluster + log_prob_of(self.head(input_), head_class)
    return _ASMoutput(output, -output.mean())


def adaptive_softmax_predict(self: Any, input: Tensor) -> Tensor:
    logits = self.head(input)
    best_of_head, best = logits.argmax(1), self._get_full_log_prob(input, logits).argmax(1)
    return torch.where(best_of_head < self.shortlist_size, best_of_head, best)


def _window_sums(x: Tensor, before: int, after: int) -> Tensor:
    """For each channel, the sum over a window from `before` channels below to `after` above."""
    padded = functional.pad(x, (0, 0, 0, 0, before, after))
    return torch.stack([padded[:, i : i + x.shape[1]] for i in range(before + after + 1)]).sum(0)


def _lrn_scale(x: Tensor, size: int, alpha: float, k: float) -> Tensor:
    """In PyTorch, the first channel never leaves the window."""
    squares, reach = x.square(), (size - 1) // 2
    is_past_first = torch.arange(x.shape[1], device=x.device)[:, None, None] > reach
    sums = _window_sums(squares, reach, reach) + torch.where(is_past_first, squares[:, :1], 0)
    return sums * (alpha / size) + k


class _CrossMapLRN(torch.autograd.Function):
    """PyTorch's gradient is not the derivative of its result: its window is one channel early."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
        scale = _lrn_scale(x, size, alpha, k)
        ctx.save_for_backward(x, scale)
        ctx.settings = size, alpha, beta
        return x * scale**-beta

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, scale), (size, alpha, beta) = ctx.saved_tensors, ctx.settings
        direct, before = gradient * scale**-beta, (size + 1) // 2
        shared = _window_sums(direct * x / scale, before, size - 1 - before)
        return direct - (2 * alpha * beta / size) * x * shared, None, None, None, None


def cross_map_lrn(self: Any, input: Tensor) -> Tensor:
    if input.ndim != 4:
        raise ValueError(f"CrossMapLRN2d takes an input of 4 axes, not {input.ndim}")
    if self.size == 1:  # PyTorch's gradient fails here, so there is none to imitate.
        return input * _lrn_scale(input, 1, self.alpha, self.k) ** -self.beta
    settings = self.size, self.alpha, self.beta, self.k
    return _CrossMapLRN.apply(input, *settings)  # type: ignore[no-untyped-call]


def batch_norm(self: Any, input: Tensor) -> Tensor:
    return _averaging_norm(self, input) if _averages(self) else _batch_norm(self, input)


def sync_batch_norm(self: Any, input: Tensor) -> Tensor:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_distributed or not _averages(self):
        return _sync_batch_norm(self, input)
    self._check_non_zero_input_channels(input)
    return _averaging_norm(self, input)


def _averages(norm: Any) -> bool:
    """Whether this call updates statistics that are the plain average over all batches."""
    if norm.momentum is not None or not (norm.training and norm.track_running_stats):
        return False
    return norm.num_batches_tracked is not None and norm.running_mean is not None


def _averaging_norm(norm: Any, x: Tensor) -> Tensor:
    """The momentum cannot be a tensor, so this gets the batch's statistics and averages them."""
    norm._check_input_dim(x)
    mean, variance = norm.running_mean.clone(), norm.running_var.clone()
    y = functional.batch_norm(x, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    norm.running_mean.add_((mean - norm.running_mean) / count)
    norm.running_var.add_((variance - norm.running_var) / count)
    return y
