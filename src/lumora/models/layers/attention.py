"""Attention with the extras that some language models add to it."""

import lumora as lm
from lumora import nn


def attention(
    q: lm.Tensor,
    k: lm.Tensor,
    v: lm.Tensor,
    mask: lm.Tensor | None,
    scale: float,
    *,
    softcap: float | None = None,
    bias: lm.Tensor | None = None,
    sinks: lm.Tensor | None = None,
) -> lm.Tensor:
    """`[kv_heads, group, tokens, value_dim]`, for queries laid out alike. None is fully masked.

    In a batch each token has its own sequence's keys, so `q` has one more axis of 1 before its
    last, and so does the result.

    Scores are scaled, limited to `softcap` by a tanh, and added to a `bias` of
    `[kv_heads, group, tokens, keys]`. `sinks`, `[kv_heads, group]`, are the scores of one more
    key, whose value is zero.
    """
    if softcap is None and bias is None and sinks is None:
        return nn.attention(q, k, v, mask=mask, scale=scale, check_empty_rows=False)
    scores = q.astype(lm.float32) @ k.astype(lm.float32).mT * scale
    if softcap is not None:
        scores = lm.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + (bias if bias.ndim == q.ndim else bias[..., None, :])
    if mask is not None:
        scores = lm.where(mask, scores, -lm.inf)
    y = lm.softmax(scores, axis=-1).astype(v.dtype) @ v
    if sinks is None:
        return y
    sinks = sinks.reshape(*sinks.shape, *[1] * (q.ndim - sinks.ndim))
    return y * lm.sigmoid(lm.logsumexp(scores, axis=-1, keepdims=True) - sinks)
