"""Attention, written out. The compiler finds the fused form, forward and backward."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.nn.layers.base import Layer, Params, widened
from lumora.nn.layers.dropout import check_rate
from lumora.nn.layers.dropout import dropout as drop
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
) -> lm.Tensor:
    """PyTorch's `scaled_dot_product_attention`, over `[..., length, features]`.

    A mask is true where a query may look, or is floats to add to the scores. A query that may look
    nowhere gives zeros. `key` is the random key for `dropout`.
    """
    queries, values = widened(queries), lm.asarray(values)
    scores = queries @ widened(keys).mT
    scores = scores * (queries.shape[-1] ** -0.5 if scale is None else scale)
    rows, columns = scores.shape[-2:]
    is_open = lm.arange(columns) <= lm.arange(rows)[:, None] if causal else None
    is_blind = None
    if mask is not None:
        scores, is_allowed = _masked(scores, lm.asarray(mask))
        is_open = is_allowed if is_open is None else is_open & is_allowed
        is_blind = ~lm.any(is_open, axis=-1, keepdims=True)
        is_open = is_open | is_blind  # The NaN of an empty softmax would reach the gradients.
    if is_open is not None:
        scores = lm.where(is_open, scores, -lm.inf)
    weights = drop(key, lm.softmax(scores, axis=-1), dropout)
    result = weights.astype(values.dtype) @ values
    return result if is_blind is None else lm.where(is_blind, 0, result)


def _masked(scores: lm.Tensor, mask: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
    """The scores with the mask's finite part added, and where it allows a look."""
    pairs = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    fits = 0 < mask.ndim <= scores.ndim and all(size in (1, room) for size, room in pairs)
    primitives.check(fits, f"attention: a mask of {mask.shape} does not fit scores {scores.shape}")
    if mask.dtype == lm.bool:
        return scores, mask
    message = f"attention: a mask holds truth values or floats, not {mask.dtype}"
    primitives.check(lm.isdtype(mask.dtype, "real floating"), message, DTypeError)
    is_allowed = mask != -lm.inf
    return scores + lm.where(is_allowed, mask, 0).astype(scores.dtype), is_allowed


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
        self._check_sizes("embed_dim", "num_heads")
        check_rate(self.dropout)
        message = f"MultiheadAttention: cannot split {self.embed_dim} into {self.num_heads} heads"
        primitives.check(self.embed_dim % self.num_heads == 0, message)

    def init(self, key: Any) -> Params:
        width, (first, second) = self.embed_dim, lm.random.split(key)
        bound = (6 / (width + 3 * width)) ** 0.5  # Glorot's.
        weight = lm.random.uniform(first, (3 * width, width), minval=-bound, maxval=bound)
        params, output = {"in_proj_weight": weight}, self._output().init(second)
        if self.bias:
            params["in_proj_bias"], output["bias"] = lm.zeros(3 * width), lm.zeros(width)
        return {**params, "out_proj": output}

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

    def _attend(self, params: Params, x: Any, memory: Any, **settings: Any) -> lm.Tensor:
        memory = x if memory is None else memory
        heads = (self._heads(params, source, i) for i, source in enumerate((x, memory, memory)))
        joined = lm.moveaxis(attention(*heads, causal=self.causal, **settings), -3, -2)
        joined = joined.reshape(*joined.shape[:-2], self.embed_dim)
        return self._output()(self._take(params, "out_proj"), joined)

    def _heads(self, params: Params, x: Any, third: int) -> lm.Tensor:
        """Queries, keys or values, as `[..., heads, length, features]`."""
        rows = slice(third * self.embed_dim, (third + 1) * self.embed_dim)
        bias = self._take(params, "in_proj_bias")[rows] if self.bias else None
        y = linear(x, self._take(params, "in_proj_weight")[rows], bias)
        y = y.reshape(*y.shape[:-1], self.num_heads, self.embed_dim // self.num_heads)
        return lm.moveaxis(y, -2, -3)

    def _output(self) -> Linear:
        return Linear(self.embed_dim, self.embed_dim, self.bias)
