"""Attention, in its textbook form. The compiler derives the fused form, forward and backward."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.nn.layers.base import Layer, Params, check_sizes, get_param, upcast
from lumora.nn.layers.dropout import check_rate
from lumora.nn.layers.dropout import dropout as apply_dropout
from lumora.nn.layers.linear import Linear, linear


def attention(
    queries: Any,
    keys: Any,
    values: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    key: Any = None,
    check_empty_rows: bool = True,
) -> lm.Tensor:
    """PyTorch's `scaled_dot_product_attention`, over `[..., length, features]`.

    A mask is true where a query may attend, or is floats to add to the scores. `key` is the random
    key for `dropout`.

    A query whose keys are all masked gives zeros. Finding those takes a pass over the mask, which
    `check_empty_rows=False` skips. Such a query then gives NaN, and so does a NaN score that is
    masked only by adding -inf.
    """
    scores, is_empty = _masked_scores(queries, keys, mask, causal, scale, check_empty_rows)
    values = lm.asarray(values)
    if not lm.isdtype(values.dtype, "real floating"):
        values = values.astype(scores.dtype)  # The weights below take the type of the values.
    weights = apply_dropout(key, lm.softmax(scores, axis=-1), dropout)
    result = weights.astype(values.dtype) @ values
    return result if is_empty is None else lm.where(is_empty, 0, result)


def attention_scores(
    queries: Any, keys: Any, *, mask: Any = None, causal: bool = False, scale: float | None = None
) -> lm.Tensor:
    """What `attention(..., check_empty_rows=False)` takes the softmax of."""
    return _masked_scores(queries, keys, mask, causal, scale, check_empty_rows=False)[0]


def _masked_scores(
    queries: Any, keys: Any, mask: Any, causal: bool, scale: float | None, check_empty_rows: bool
) -> tuple[lm.Tensor, lm.Tensor | None]:
    """The scores, and which rows have no key, if that is checked."""
    queries = upcast(queries)
    scores = queries @ upcast(keys).mT
    scores = scores * (queries.shape[-1] ** -0.5 if scale is None else scale)
    rows, columns = scores.shape[-2:]
    is_visible = lm.arange(columns) <= lm.arange(rows)[:, None] if causal else None
    is_empty = None
    mask = None if mask is None else _checked_mask(lm.asarray(mask), scores)
    if mask is not None and mask.dtype != lm.bool:
        is_allowed = mask != -lm.inf if check_empty_rows else None
        bias = mask if is_allowed is None else lm.where(is_allowed, mask, 0)
        scores, mask = scores + bias.astype(scores.dtype), is_allowed
    if mask is not None:
        is_visible = mask if is_visible is None else is_visible & mask
        if check_empty_rows:
            is_empty = ~lm.any(is_visible, axis=-1, keepdims=True)
            # An empty row is unmasked, or the NaN of its softmax would reach the gradients.
            is_visible = is_visible | is_empty
    return (scores if is_visible is None else lm.where(is_visible, scores, -lm.inf)), is_empty


def multi_head_attention(
    queries: lm.Tensor, keys: lm.Tensor, values: lm.Tensor, num_heads: int, **options: Any
) -> lm.Tensor:
    """`attention` with the features of `[..., length, features]` split into heads, and rejoined."""

    def split_heads(x: lm.Tensor) -> lm.Tensor:
        return lm.moveaxis(x.reshape(*x.shape[:-1], num_heads, x.shape[-1] // num_heads), -2, -3)

    heads = attention(split_heads(queries), split_heads(keys), split_heads(values), **options)
    heads = lm.moveaxis(heads, -3, -2)
    return heads.reshape(*heads.shape[:-2], values.shape[-1])


def _checked_mask(mask: lm.Tensor, scores: lm.Tensor) -> lm.Tensor:
    pairs = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    fits = 0 < mask.ndim <= scores.ndim and all(size in (1, full) for size, full in pairs)
    primitives.check(fits, f"attention: a mask of {mask.shape} does not fit scores {scores.shape}")
    message = f"attention: a mask must be booleans or floats, not {mask.dtype}"
    primitives.check(lm.isdtype(mask.dtype, ("bool", "real floating")), message, DTypeError)
    return mask


@dataclass(frozen=True)
class MultiheadAttention(Layer):
    """`x`, of `[..., length, embed_dim]`, attends to `memory`, or else to itself.

    A mask is as for `attention`, and broadcasts to `[..., heads, length, memory's length]`.
    """

    embed_dim: int
    num_heads: int
    _: KW_ONLY
    dropout: float = 0.0
    causal: bool = False
    bias: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, "embed_dim", "num_heads")
        check_rate(self.dropout)
        message = f"MultiheadAttention: cannot split {self.embed_dim} into {self.num_heads} heads"
        primitives.check(self.embed_dim % self.num_heads == 0, message)

    def init(self, key: Any) -> Params:
        width, (in_key, out_key) = self.embed_dim, lm.random.split(key)
        bound = (6 / (width + 3 * width)) ** 0.5  # Glorot initialisation, as in PyTorch.
        weight = lm.random.uniform(in_key, (3 * width, width), minval=-bound, maxval=bound)
        params, out_proj = {"in_proj_weight": weight}, self._out_proj().init(out_key)
        if self.bias:
            params["in_proj_bias"], out_proj["bias"] = lm.zeros(3 * width), lm.zeros(width)
        return {**params, "out_proj": out_proj}

    def __call__(
        self,
        params: Params,
        x: Any,
        memory: Any = None,
        *,
        mask: Any = None,
        statistics: Any = None,
    ) -> lm.Tensor:
        return self._attend(params, x, memory, mask=mask)

    def train(
        self,
        params: Params,
        x: Any,
        memory: Any = None,
        *,
        mask: Any = None,
        key: Any = None,
        statistics: Any = None,
    ) -> tuple[lm.Tensor, Any]:
        return self._attend(params, x, memory, mask=mask, dropout=self.dropout, key=key), statistics

    def _attend(self, params: Params, x: Any, memory: Any, **options: Any) -> lm.Tensor:
        def in_proj(source: Any, index: int) -> lm.Tensor:
            rows = slice(index * self.embed_dim, (index + 1) * self.embed_dim)
            bias = get_param(self, params, "in_proj_bias")[rows] if self.bias else None
            return linear(source, get_param(self, params, "in_proj_weight")[rows], bias)

        memory = x if memory is None else memory
        q, k, v = in_proj(x, 0), in_proj(memory, 1), in_proj(memory, 2)
        y = multi_head_attention(q, k, v, self.num_heads, causal=self.causal, **options)
        return self._out_proj()(get_param(self, params, "out_proj"), y)

    def _out_proj(self) -> Linear:
        return Linear(self.embed_dim, self.embed_dim, self.bias)
