"""The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, for inference."""

from typing import Any

import lumora as lm
from lumora import Tensor, nn
from lumora.torch.aten.table import AtenOp, translates

_PADDING_MASK = 1  # PyTorch's `mask_type` for `[batch, keys]`. Other masks broadcast as they are.


def _linear(op: AtenOp, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Halves are rounded after each layer, as in PyTorch."""
    return op.operand(op.operand(x) @ op.operand(weight).mT + op.operand(bias))


def _attend(
    op: AtenOp, inputs: list[Tensor], heads: int, weights: Any, mask: Any, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    """The result, and the attention weights. `weights` are both projections' weights and biases."""
    qkv_weight, qkv_bias, *output_projection = weights
    width = qkv_weight.shape[0] // 3

    def project(part: int, x: Tensor) -> Tensor:
        rows = slice(part * width, (part + 1) * width)
        y = _linear(op, x, qkv_weight[rows], qkv_bias[rows])
        return lm.moveaxis(lm.reshape(y, (*y.shape[:2], heads, width // heads)), 1, 2)

    q, k, v = (project(part, x) for part, x in enumerate(inputs))
    if mask is not None:  # On this path the mask is not additive: any nonzero hides a key.
        mask = ~lm.astype(mask[:, None, None, :] if mask_type == _PADDING_MASK else mask, lm.bool)
    probabilities = lm.softmax(nn.attention_scores(q, k, mask=mask), axis=-1)
    merged = lm.reshape(lm.moveaxis(probabilities @ v, 1, 2), (*inputs[0].shape[:2], width))
    return _linear(op, merged, *output_projection), probabilities


@translates("_native_multi_head_attention")
def multi_head_attention(
    op: AtenOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Tensor]:
    if query.size == 0:
        return [query, lm.zeros(0)]
    weights = qkv_weight, qkv_bias, output_weight, output_bias
    result, probabilities = _attend(op, [query, key, value], heads, weights, mask, mask_type)
    if not need_weights:
        return [result, lm.zeros(0)]
    return [result, lm.mean(probabilities, axis=1) if average_weights else probabilities]


@translates("_transformer_encoder_layer_fwd")
def encoder_layer(op: AtenOp, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    if x.size == 0:
        return x
    attention_weights, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attention(x: Tensor) -> Tensor:
        return _attend(op, [x, x, x], heads, attention_weights, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _linear(op, x, *up)
        return _linear(op, lm.gelu(hidden) if use_gelu else lm.relu(hidden), *down)

    def norm(x: Tensor, affine: Any) -> Tensor:
        return op.operand(lm.layer_norm(op.operand(x), *map(op.operand, affine), eps=eps))

    x = op.operand(x)
    for block, affine in ((attention, first_norm), (feed_forward, second_norm)):
        x = op.operand(x + block(norm(x, affine))) if norm_first else norm(x + block(x), affine)
    return x
