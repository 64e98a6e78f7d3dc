"""PyTorch's fused attention operations, written out. The search finds their one-pass form again."""

from typing import Any

from torch.fx import Node

import lumora as lm
from lumora.torch._aten.table import Site, translates


def arguments(node: Node) -> dict[str, Any]:
    """Each of these operations has its own order of much the same arguments."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _has_dropout(node: Node) -> str:
    return "with dropout" if arguments(node).get("dropout_p") else ""


@translates(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
    _has_dropout,
)
def attention(site: Site, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> list[lm.Tensor]:
    """The result, and each row's log-sum-exp. A row that is masked whole gives zeros."""
    given = {
        name: site.translation.look_up(x) if isinstance(x, Node) else x
        for name, x in arguments(site.node).items()
    }
    (batch, heads, rows, width), (_, kv_heads, columns, _) = q.shape, k.shape
    grouped = batch, kv_heads, heads // kv_heads, rows
    q, k, v = lm.reshape(q, (*grouped, width)), k[:, :, None], v[:, :, None]
    scale = given.get("scale")
    scores = site.operand(q) @ site.operand(k).mT * (width**-0.5 if scale is None else scale)
    seen = None
    if given.get("is_causal"):
        seen = lm.arange(columns) <= lm.arange(rows)[:, None]
        scores = lm.where(seen, scores, -lm.inf)
    is_open: Any = True
    if (bias := given.get("attn_mask", given.get("attn_bias"))) is not None:
        bias = lm.reshape(bias, (1,) * (4 - bias.ndim) + bias.shape)
        by_head = grouped[1:3] if bias.shape[1] != 1 else (1, 1)
        bias = site.operand(lm.reshape(bias, (bias.shape[0], *by_head, *bias.shape[2:])))
        scores, finite = scores + bias, bias != -lm.inf
        is_open = lm.any(finite if seen is None else finite & seen, axis=-1, keepdims=True)
    mixed = lm.where(is_open, lm.astype(lm.softmax(scores), v.dtype) @ v, 0)
    totals = lm.where(is_open, lm.logsumexp(scores, axis=-1, keepdims=True), 0)
    return [lm.reshape(mixed, site.shape), lm.reshape(totals, (batch, heads, rows))]
