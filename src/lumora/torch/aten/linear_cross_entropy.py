"""The chunked operations behind `nn.LinearCrossEntropyLoss`. The compiler does its own tiling."""

from functools import partial
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.indexing import forbid_negative
from lumora.torch.aten.table import AtenOp, translates
from lumora.train import vjp


def _linear_cross_entropy(
    op: AtenOp, target: Tensor, weight: Any, ignored: int, reduction: str, *linear: Tensor
) -> Tensor:
    x, matrix, *bias = linear
    log_probs = lm.log_softmax(sum(bias, x @ matrix.mT), axis=-1)
    weight = lm.ones(matrix.shape[0], dtype=x.dtype) if weight is None else op.operand(weight)
    if target.ndim == 2:  # It holds probabilities.
        losses = -lm.sum(log_probs * op.operand(target) * weight, axis=-1)
        scales = lm.ones_like(losses)
    else:
        labels = forbid_negative(lm.where(target == ignored, 0, target), matrix.shape[0])
        scales = lm.where(target == ignored, 0, weight[labels])
        chosen = lm.take_along_axis(log_probs, labels[:, None], axis=1)[:, 0]
        losses = lm.where(target == ignored, 0, -chosen * scales)
    if reduction == "none":
        return losses
    return lm.sum(losses) / lm.sum(scales) if reduction == "mean" else lm.sum(losses)


@translates("torch_nn._linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    op: AtenOp, x: Any, matrix: Any, target: Any, bias: Any, weight: Any, *settings: Any
) -> list[Any]:
    """The loss, and those of its three gradients that the last settings ask for."""
    reduction, ignored = settings[:2]
    linear = [op.operand(y) for y in (x, matrix, bias) if y is not None]
    loss = partial(_linear_cross_entropy, op, target, weight, ignored, reduction)
    value, pull_back = vjp(loss, *linear)
    gradients = [*pull_back(lm.ones_like(value)), None]
    unwanted = [lm.zeros((0,) * rank) for rank in (2, 2, 1)]
    choices = zip(settings[-3:], gradients, unwanted, strict=False)
    return [value, *(y if is_wanted else empty for is_wanted, y, empty in choices)]


@translates("torch_nn._linear_cross_entropy_batch_chunked_no_reduction")
def unreduced_linear_cross_entropy(
    op: AtenOp, x: Any, matrix: Any, target: Any, bias: Any, weight: Any, ignored: int, *_: Any
) -> Tensor:
    linear = [op.operand(y) for y in (x, matrix, bias) if y is not None]
    return _linear_cross_entropy(op, target, weight, ignored, "none", *linear)
