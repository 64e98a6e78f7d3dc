"""PyTorch's fused attention operations and their gradients.

They become `nn.attention`, in which the compiler finds the online softmax again. Beside its
result, each gives every row's log-sum-exp, from which the backward pass rematerialises the weights.
"""

from typing import Any

from torch.fx import map_arg

import lumora as lm
from lumora import Tensor, nn
from lumora.torch.aten.creation import random_key
from lumora.torch.aten.table import AtenOp, arguments, translates
from lumora.train import vjp

_NAMES = """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
_BACKWARD_NAMES = " ".join(f"{name}_backward" for name in _NAMES.split())


class _FusedAttention:
    """The settings of one operation. Its methods take tensors as `by_group` shapes them."""

    def __init__(self, op: AtenOp, q: Any, k: Any) -> None:
        # Each of the operations has its own order of much the same arguments.
        self.given: Any = map_arg(arguments(op.node), op.translator.look_up)
        self.kv_heads = k.shape[1]
        self.bias = self.given.get("attn_mask", self.given.get("attn_bias"))
        self.scale, self.is_causal = self.given.get("scale"), bool(self.given.get("is_causal"))
        self.dropout = self.given.get("dropout_p") or 0.0
        self.key = random_key(op) if self.dropout else None
        self.causal_mask = lm.arange(k.shape[2]) <= lm.arange(q.shape[2])[:, None]

    def by_group(self, x: Tensor) -> Tensor:
        """`[batch, heads, ...]` as `[batch, kv_heads, heads in each group, ...]`, to broadcast."""
        x = lm.reshape(x, (1,) * (4 - x.ndim) + x.shape)
        groups = 1 if x.shape[1] == 1 else self.kv_heads
        return lm.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))

    def scores(self, q: Any, k: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.attention_scores(q, k, mask=bias, causal=self.is_causal, scale=self.scale)


@translates(_NAMES)
def attention(op: AtenOp, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> list[Tensor]:
    """The result, and each row's log-sum-exp. Both are zero in a row that is masked entirely."""
    fused, rows = _FusedAttention(op, q, k), q.shape[:3]
    q, k, v = op.operand(fused.by_group(q)), op.operand(fused.by_group(k)), fused.by_group(v)
    bias = None if fused.bias is None else op.operand(fused.by_group(fused.bias))
    # PyTorch only adds the bias, so a NaN score shows through a -inf. Empty rows are zeroed below.
    settings: Any = dict(causal=fused.is_causal, scale=fused.scale, dropout=fused.dropout)
    result = nn.attention(q, k, v, mask=bias, key=fused.key, check_empty_rows=False, **settings)
    logsumexp = lm.logsumexp(fused.scores(q, k, bias), axis=-1, keepdims=True)
    if bias is not None:
        is_visible = (bias != -lm.inf) & fused.causal_mask if fused.is_causal else bias != -lm.inf
        has_keys = lm.any(is_visible, axis=-1, keepdims=True)
        result, logsumexp = lm.where(has_keys, result, 0), lm.where(has_keys, logsumexp, 0)
    logsumexp = lm.reshape(logsumexp, rows)
    # One of PyTorch's kernels pads the rows, and another has a last axis of size 1.
    shape = tuple(map(op.translator.size, op.node.meta["val"][1].shape))
    if len(shape) > 2 and shape[2] != 0:
        logsumexp = lm.reshape(lm.pad(logsumexp, [(0, 0), (0, 0), (0, shape[2] - rows[2])]), shape)
    return [lm.reshape(result, op.shape), logsumexp]


@translates(_BACKWARD_NAMES, shape_only="philox_seed philox_offset cum_seq_q cum_seq_k")
def attention_backward(
    op: AtenOp, gradient: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any
) -> Any:
    """The gradients of `q`, `k`, `v` and the bias, with no pass to find the softmax's statistics.

    With `weights = exp(scores - logsumexp)`, the result is `(weights @ v) / sum(weights)`, and that
    divisor is 1. So the two sums have the cotangents `gradient` and `-sum(gradient * result)`.
    """
    fused = _FusedAttention(op, q, k)
    logsumexp = fused.given["logsumexp"]
    logsumexp = lm.reshape(logsumexp, logsumexp.shape[:3])[:, :, : q.shape[2], None]

    def sums(*operands: Tensor) -> Any:
        q, k, v, *bias = map(fused.by_group, operands)
        weights = lm.exp(fused.scores(q, k, *bias) - fused.by_group(logsumexp))
        return nn.dropout(fused.key, weights, fused.dropout) @ v, lm.sum(weights, axis=-1)

    gradient, result = (op.operand(fused.by_group(x)) for x in (gradient, fused.given["out"]))
    pull_back = vjp(sums, *[op.operand(x) for x in (q, k, v, fused.bias) if x is not None])[1]
    return [*pull_back((gradient, -lm.sum(gradient * result, axis=-1))), None]
