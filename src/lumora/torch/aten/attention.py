"""PyTorch's fused attention operations, written out. The search finds their one-pass form again."""

from typing import Any

from torch.fx import Node

import lumora as lm
from lumora.torch.aten.sources import key_of
from lumora.torch.aten.table import Site, arguments, translates
from lumora.train import vjp

_NAMES = """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""


class _Attention:
    """Scores have the axes batch, key head, query head within its group, row and column."""

    def __init__(self, site: Site, q: Any, k: Any) -> None:
        # Each of these operations has its own order of much the same arguments.
        self.given = {
            name: site.translation.look_up(x) if isinstance(x, Node) else x
            for name, x in arguments(site.node).items()
        }
        self.site, self.bias = site, self.given.get("attn_mask", self.given.get("attn_bias"))
        (batch, heads, rows, _), (_, kv_heads, columns, _) = q.shape, k.shape
        self.rows = batch, kv_heads, heads // kv_heads, rows
        is_causal = self.given.get("is_causal")
        self.seen = lm.arange(columns) <= lm.arange(rows)[:, None] if is_causal else None

    def by_row(self, x: lm.Tensor) -> lm.Tensor:
        return lm.reshape(x, (*self.rows, x.shape[-1]))

    def grouped(self, bias: lm.Tensor) -> lm.Tensor:
        bias = lm.reshape(bias, (1,) * (4 - bias.ndim) + bias.shape)
        by_head = self.rows[1:3] if bias.shape[1] != 1 else (1, 1)
        return self.site.operand(lm.reshape(bias, (bias.shape[0], *by_head, *bias.shape[2:])))

    def scores(self, q: Any, k: lm.Tensor, bias: lm.Tensor | None = None) -> lm.Tensor:
        scale = self.given.get("scale")
        products = self.site.operand(self.by_row(q)) @ self.site.operand(k[:, :, None]).mT
        scores = products * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = scores if self.seen is None else lm.where(self.seen, scores, -lm.inf)
        return scores if bias is None else scores + self.grouped(bias)

    def is_open(self) -> Any:
        """Whether a row sees any column."""
        if self.bias is None:
            return True
        finite = self.grouped(self.bias) != -lm.inf
        return lm.any(finite if self.seen is None else finite & self.seen, axis=-1, keepdims=True)

    def mix(self, weights: lm.Tensor, v: lm.Tensor) -> lm.Tensor:
        if rate := self.given.get("dropout_p"):
            is_kept = lm.random.uniform(key_of(self.site), weights.shape) >= rate
            weights = lm.where(is_kept, weights * (1 / (1 - rate) if rate < 1 else 0), 0)
        return lm.astype(weights, v.dtype) @ v[:, :, None]


@translates(_NAMES)
def attention(site: Site, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> list[lm.Tensor]:
    """The result, and each row's log-sum-exp. A row that is masked whole gives zeros."""
    parts = _Attention(site, q, k)
    scores, is_open = parts.scores(q, k, parts.bias), parts.is_open()
    mixed = lm.where(is_open, parts.mix(lm.softmax(scores), v), 0)
    totals = lm.where(is_open, lm.logsumexp(scores, axis=-1, keepdims=True), 0)
    totals = lm.reshape(totals, q.shape[:3])
    # One of PyTorch's kernels has room for more rows, and another has a last axis of one.
    shape = tuple(map(site.translation.size, site.node.meta["val"][1].shape))
    if shape[2:3] not in ((), (0,)):
        totals = lm.reshape(lm.pad(totals, [(0, 0), (0, 0), (0, shape[2] - q.shape[2])]), shape)
    return [lm.reshape(mixed, site.shape), totals]


@translates(
    " ".join(f"{name}_backward" for name in _NAMES.split()),
    unread="philox_seed philox_offset cum_seq_q cum_seq_k",
)
def gradients(site: Site, gradient: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> Any:
    """The result is a weighted sum over the weights' total, which the saved logarithm makes 1."""
    parts = _Attention(site, q, k)
    totals = parts.given["logsumexp"]
    totals = lm.reshape(totals, totals.shape[:3])[:, :, : q.shape[2], None]

    def sums(q: lm.Tensor, k: lm.Tensor, v: lm.Tensor, *bias: lm.Tensor) -> Any:
        weights = lm.exp(parts.scores(q, k, *bias) - parts.by_row(totals))
        return parts.mix(weights, v), lm.sum(weights, axis=-1)

    gradient, result = (site.operand(parts.by_row(x)) for x in (gradient, parts.given["out"]))
    operands = [site.operand(x) for x in (q, k, v, parts.bias) if x is not None]
    found = vjp(sums, *operands)[1]((gradient, -lm.sum(gradient * result, axis=-1)))
    return [*found, None]
