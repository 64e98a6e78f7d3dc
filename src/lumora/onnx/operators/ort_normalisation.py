"""ONNX Runtime's normalisations, most of which also fuse a residual or an embedding sum."""

from typing import Any, Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx.operators.normalisation import StashType, axes_from, layer_norm, rms_norm
from lumora.onnx.ort_table import ort_operator
from lumora.onnx.table import require

BERT_EPSILON = 1e-12


@ort_operator("LayerNormalization", "T V V -> V any any", domain="")
def early_layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    """ONNX has this from opset 17 on, but ONNX Runtime's optimiser writes it in any opset."""
    settings: Any = {"axis": axis, "epsilon": epsilon, "stash_type": stash_type}
    return layer_norm(x, scale, bias, outputs=outputs, **settings)


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return lm.rsqrt(lm.mean(x * x, axis=axes_from(x, axis), keepdims=True) + epsilon)


@ort_operator("SimplifiedLayerNormalization", "T V -> V any", domain="")
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> tuple[Tensor, Tensor]:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, _inverse_rms(x, axis, epsilon)


def _residual_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = x + lm.broadcast_to(skip, x.shape)
    return total if bias is None else total + lm.broadcast_to(bias, x.shape)


@ort_operator("SkipLayerNormalization", "T T T T T -> T any any T")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Tensor, ...]:
    total = _residual_sum(x, skip, bias)
    return *layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon, stash_type=1, outputs=3), total


@ort_operator("SkipSimplifiedLayerNormalization", "T T T T -> T any any T")
def skip_simplified_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Tensor, ...]:
    total = _residual_sum(x, skip, bias)
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y, lm.zeros_like(inverse), inverse, total  # It subtracts a mean of zero.


@ort_operator("EmbedLayerNormalization", "int32 int32 T T T T T int32 int32 -> T any T")
def embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised sum of the embeddings, each sequence's length, and the sum itself."""
    require(input_ids.ndim == 2, f"needs ids of [batch, length], not {input_ids.shape}")
    is_paired = (segment_ids is None) == (segment_embedding is None)
    require(is_paired, "needs segment_ids and segment_embedding together")
    batch, length = input_ids.shape
    positions = lm.arange(length) if position_ids is None else position_ids
    total = word_embedding[input_ids] + position_embedding[positions]
    if segment_ids is not None and segment_embedding is not None:
        total = total + segment_embedding[segment_ids]
    lengths = lm.zeros(batch, lm.int32) if mask is None else lm.sum(mask == 1, 1, dtype=lm.int32)
    return lm.layer_norm(total, gamma, beta, eps=epsilon), lengths, total
