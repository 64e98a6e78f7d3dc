"""ONNX Runtime's fused attentions, and its rotary embedding."""

from itertools import accumulate, pairwise
from typing import Any, Literal

import lumora as lm
from lumora import Tensor
from lumora.errors import ShapeError
from lumora.graph import least
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.operators.ort_quantized import scaled_matmul
from lumora.onnx.ort_table import ort_operator
from lumora.onnx.table import Refused, require
from lumora.onnx.values import Ints, Size, Sizes, static_size

_MASK_FILTER = -10000.0  # What ONNX Runtime adds to a masked score, unless the node says otherwise.


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """`[batch, length, heads * size]` as `[batch, heads, length, size]`."""
    fits = x.ndim == 3 and heads > 0 and x.shape[2] % heads == 0
    require(fits, f"cannot split {x.shape} into [batch, length, {heads} heads * size]")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def _join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def _split_features(x: Tensor, sizes: Sizes) -> list[Tensor]:
    sizes = [*map(static_size, sizes)]
    fits = len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == x.shape[-1]
    require(fits, f"cannot split {x.shape} into queries, keys and values of sizes {sizes}")
    return [x[..., start:end] for start, end in pairwise([0, *accumulate(sizes)])]


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    return query @ key.mT * (scale or static_size(query.shape[-1]) ** -0.5)


def _padding_mask(mask: Tensor, batch: Size, length: Size) -> Tensor:
    """Which keys are visible. `mask` has a flag per key, or each sequence's end and then start."""
    if mask.ndim > 1:
        require(mask.ndim <= 3, f"a mask cannot have the shape {mask.shape}")
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    fits = mask.shape in ((batch,), (2 * batch,))
    require(fits, f"a mask of shape {mask.shape} does not fit a batch of {batch}")
    positions, bounds = lm.arange(length), mask[:, None, None, None]
    is_kept = positions < bounds[:batch]
    return is_kept if mask.shape == (batch,) else is_kept & (positions >= bounds[batch:])


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past_length: Size,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
) -> Tensor:
    """The operands are split into heads. The first query follows `past_length` keys."""
    scores = _scores(query, key, scale)
    batch, _, rows, columns = shape = scores.shape
    if bias is not None:
        scores = scores + lm.broadcast_to(bias, shape)
    if mask is not None:
        penalty = lm.where(_padding_mask(mask, batch, columns), 0, mask_filter_value)
        scores = scores + lm.broadcast_to(penalty.astype(scores.dtype), shape)
    if unidirectional and rows != 1:
        is_visible = lm.arange(columns) <= lm.arange(rows)[:, None] + past_length
        scores = lm.where(is_visible, scores, -lm.inf)
    return _join_heads(lm.softmax(scores, axis=-1) @ value)


def _self_attention(
    projected: list[Tensor],
    heads: int,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    outputs: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    """`past`, and the second output, hold the keys and the values in one tensor."""
    query, key, value = (_split_heads(x, heads) for x in projected)
    if past is not None:
        fits = past.ndim == 5 and past.shape[0] == 2
        require(fits, f"past needs 5 axes, the first of size 2, not {past.shape}")
        key, value = lm.concat([past[0], key], axis=2), lm.concat([past[1], value], axis=2)
    y = _attend(query, key, value, mask, bias, key.shape[2] - query.shape[2], **settings)
    return (y,) if outputs == 1 else (y, lm.stack([key, value]))


@ort_operator("Attention", "T T T int32 T T any -> T T", forwards_to=_attend)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Refused = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    projected = x @ weights if bias is None else x @ weights + bias
    parts = _split_features(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, num_heads, mask_index, past, attention_bias, outputs, **settings)


@ort_operator("QAttention", "A B T T T int32 A B T -> T T", forwards_to=_attend)
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    zeros = input_zero_point, weight_zero_point
    projected = scaled_matmul(x, weight, input_scale, weight_scale, *zeros, bias)
    parts = _split_features(projected, [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, num_heads, mask_index, past, None, outputs, **settings)


@ort_operator("MultiHeadAttention", "T T T T int32 T T T any any -> T T T any", forwards_to=_attend)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Refused = None,
    cache_indirection: Refused = None,
    *,
    num_heads: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    if key is None or value is None:
        problem = "a query or a key that packs several operands is not supported"
        raise UnsupportedError(f"{problem}: optimise the model for ONNX Runtime's CPU provider")
    operands = [query, key, value]
    if bias is not None:
        widths = [query.shape[-1], query.shape[-1], bias.size - 2 * query.shape[-1]]
        # Keys and values that come split into heads are an encoder's, and already have their bias.
        pairs = zip(operands, _split_features(bias, widths), strict=True)
        operands = [x + own if x.ndim == 3 else x for x, own in pairs]
    query = _split_heads(operands[0], num_heads)
    key, value = (x if x.ndim == 4 else _split_heads(x, num_heads) for x in operands[1:])
    require((past_key is None) == (past_value is None), "needs past_key and past_value together")
    past_length: Size = 0
    if past_key is not None and past_value is not None:
        key, value = lm.concat([past_key, key], axis=2), lm.concat([past_value, value], axis=2)
        past_length = past_key.shape[2]
    y = _attend(query, key, value, key_padding_mask, attention_bias, past_length, **settings)
    return y, key, value


def _rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotates each head's first features. The tables have a row for each of `positions`."""
    half, leading = static_size(cos.shape[-1]), x.shape[:-1]
    fits = cos.ndim == 2 and cos.shape == sin.shape and 2 * half <= static_size(x.shape[-1])
    require(fits, f"tables of {cos.shape} and {sin.shape} do not fit heads of {x.shape[-1]}")
    shape, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    pairs = x[..., : 2 * half].reshape(*leading, *shape)
    cos, sin = (lm.expand_dims(table[positions][:, None], axis) for table in (cos, sin))
    signs = (2 * lm.arange(2) - 1).astype(x.dtype).reshape((2,) if interleaved else (2, 1))
    rotated = (pairs * cos + lm.flip(pairs, axis=axis) * (sin * signs)).reshape(*leading, 2 * half)
    return rotated if 2 * half == x.shape[-1] else lm.concat([rotated, x[..., 2 * half :]], axis=-1)


@ort_operator("RotaryEmbedding", "T int64 T T -> T")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise UnsupportedError(f"scale={scale} is not supported: put it into the two tables")
    width = rotary_embedding_dim or 2 * static_size(cos_cache.shape[-1])
    require(x.ndim == 4 or num_heads or not rotary_embedding_dim, "needs num_heads")
    heads = x if x.ndim == 4 else _split_heads(x, num_heads or static_size(x.shape[-1]) // width)
    if position_ids.ndim < 2:  # It is the position of the first token.
        position_ids = position_ids.reshape(1, 1) + lm.arange(heads.shape[2])
    tables = cos_cache[:, : width // 2], sin_cache[:, : width // 2]
    rotated = _rotate(heads, position_ids, *tables, interleaved)
    return rotated if x.ndim == 4 else _join_heads(rotated)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    """A cache of `length` rows: `past` up to each sequence's start, then `new`, then zeros."""
    batch, _, count, _ = new.shape
    offsets = lm.arange(length) - starts[:, None]
    rows = new[lm.arange(batch)[:, None], :, lm.clip(offsets, 0, count - 1)].transpose(0, 2, 1, 3)
    offsets = offsets[:, None, :, None]
    rows = lm.where(offsets < count, rows, 0)
    if past is None:
        return rows
    widths = [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)]
    return lm.where(offsets < 0, lm.pad(past, widths), rows)


@ort_operator(
    "GroupQueryAttention", "T T T T T int32 int32 T T int64 T T any any T T any -> T T T any"
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Size,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Refused = None,
    v_scale: Refused = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Refused = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: Literal[1] = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, ...]:
    """`seqlens_k` is the position of each sequence's last token. What follows it is padding."""
    heads = [num_heads, kv_num_heads, kv_num_heads]
    fits = kv_num_heads > 0 and num_heads % kv_num_heads == 0
    require(fits, f"num_heads={num_heads} is not a multiple of kv_num_heads={kv_num_heads}")
    require((key is None) == (value is None), "needs key and value together")
    require((past_key is None) == (past_value is None), "needs past_key and past_value together")
    if key is None or value is None:
        query, key, value = _split_features(
            query, [query.shape[-1] // sum(heads) * n for n in heads]
        )
    query, key, value = map(_split_heads, (query, key, value), heads)
    batch, _, rows, size = query.shape
    require(key.shape[2] == rows, f"needs a key for each of {rows} queries, not {key.shape[2]}")
    # A cache that is allocated in full at the start keeps its length.
    capacity = 0 if past_key is None else past_key.shape[2]
    length = total_sequence_length + capacity - least(total_sequence_length, capacity)
    ends = lm.arange(length)[seqlens_k.reshape(batch)] + 1  # Beyond the cache, it is an IndexError.
    starts = lm.maximum(ends - rows, 0)  # A prompt may be shorter than its rows.
    positions = starts[:, None] + lm.arange(rows)
    if q_norm_weight is not None:
        query = lm.rms_norm(query, q_norm_weight, eps=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        key = lm.rms_norm(key, k_norm_weight, eps=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        tables = positions if position_ids is None else position_ids, cos_cache, sin_cache
        query, key = (_rotate(x, *tables, rotary_interleaved) for x in (query, key))
    key, value = (
        _appended(past_key, key, starts, length),
        _appended(past_value, value, starts, length),
    )

    groups = batch, kv_num_heads, num_heads // kv_num_heads
    scores = _scores(query.reshape(*groups, rows, size), key[:, :, None], scale)
    if softcap > 0:
        scores = softcap * lm.tanh(scores / softcap)
    if attention_bias is not None:
        bias = lm.pad(attention_bias, [(0, 0)] * 3 + [(0, length - attention_bias.shape[-1])])
        bias = lm.broadcast_to(bias, (batch, num_heads, rows, length))
        scores = scores + bias.reshape(scores.shape)
    last = lm.minimum(positions, ends[:, None] - 1)
    distances = last[:, None, None, :, None] - lm.arange(length)
    is_visible = distances >= 0
    if local_window_size >= 0:
        is_visible &= distances < local_window_size
    scores = lm.where(is_visible, scores, -lm.inf)
    y = lm.softmax(scores, axis=-1) @ value[:, :, None]
    if head_sink is not None or smooth_softmax == 1:  # An extra key, whose value is zero.
        sink = 0 if head_sink is None else head_sink.reshape(*groups[1:], 1, 1)
        y = y * lm.sigmoid(lm.logsumexp(scores, axis=-1, keepdims=True) - sink)
    return _join_heads(y.reshape(batch, num_heads, rows, value.shape[-1])), key, value
