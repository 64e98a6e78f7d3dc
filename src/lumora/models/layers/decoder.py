"""The base of every language model: embedding, a stack of blocks and a head, over a KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora import nn
from lumora.distributed import split
from lumora.models.layers.attention import attention
from lumora.models.layers.config import HEAD, DecoderConfig
from lumora.models.layers.kv_cache import KVCache
from lumora.models.layers.quantized import Quantized

# The most tokens in one step: enough to reuse each weight well, with activations that stay small.
PREFILL_CHUNK = 256
# Tensor cores take larger tiles, and a GPU needs over a hundred tiles to stay busy.
TENSOR_CORE_CHUNK = 2048
_ALL_ROWS = slice(None)
# A context variable, since another thread may be tracing the same network for decode.
_tensor_core_types = ContextVar[Collection[Any]]("tensor_core_types", default=())


@contextmanager
def on_tensor_cores(types: Collection[Any]) -> Iterator[None]:
    """In this context, multi-token inputs to a matrix of one of `types` are rounded to its type.

    Attention's operands are rounded too: to float16 if the cache is float16.
    """
    token = _tensor_core_types.set(types)
    try:
        yield
    finally:
        _tensor_core_types.reset(token)


def column_parallel(x: lm.Tensor, name: str) -> lm.Tensor:
    """Under tensor parallelism, splits the last axis of `x`, and so the weights that compute it."""
    return split(x, tensor=-1, name=name, optional=True)


class LowRank(NamedTuple):
    """What a LoRA adapter adds to a matrix: `scale * b @ a`, which is never formed."""

    a: lm.Tensor | NDArray[Any]
    b: lm.Tensor | NDArray[Any]
    scale: float

    def product(self, x: lm.Tensor) -> lm.Tensor:
        return nn.linear(nn.linear(x, self.a) * self.scale, self.b)


class Decoder(ABC):
    """A decoder-only transformer. An architecture defines `block` and `head`.

    `weights` has the tensors of `config.shapes()`. A matrix that is not an array is quantised, and
    has its own `product` and `rows`. `kv_cache` and `activations` name data types. With
    `activations=None` they are float32, but the engine may round a prompt's for tensor cores.
    """

    max_chunk = TENSOR_CORE_CHUNK  # The most tokens that the architecture allows in one step.

    def __init__(
        self,
        config: DecoderConfig,
        weights: Mapping[str, Any],
        context: int,
        kv_cache: str = "float32",
        activations: str | None = "float32",
        adapter: Mapping[str, LowRank] | None = None,
    ) -> None:
        self.config, self.weights, self.adapter = config, weights, adapter or {}
        self.cache_dtype, self.activations = getattr(lm, kv_cache), activations
        self.context = context

    def logits(self, tokens: lm.Tensor, cache: KVCache, rows: slice = _ALL_ROWS) -> lm.Tensor:
        """The logits after these `rows` of `tokens`: `[rows, vocab_size]`."""
        return column_parallel(self.head(self.hidden_states(tokens, cache, rows)), "the vocabulary")

    def hidden_states(
        self, tokens: lm.Tensor, cache: KVCache, rows: slice = _ALL_ROWS
    ) -> lm.Tensor:
        """The last block's output for these `rows`. Of the others it computes only k and v."""
        x = column_parallel(self.embed(tokens, cache), "the embedding")
        x = split(x, tensor=None)  # An all-gather: every rank has all of the residual stream.
        last = self.config.num_hidden_layers - 1
        for layer in range(last + 1):
            x = self.block(x, layer, cache, rows if layer == last else _ALL_ROWS)
        return x

    def embed(self, tokens: lm.Tensor, cache: KVCache) -> lm.Tensor:
        table = self.weights[self.config.embedding]
        if isinstance(table, np.ndarray):
            return lm.asarray(table)[tokens].astype(lm.float32)
        return table.rows(tokens)

    @abstractmethod
    def block(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        """One layer's output for these `rows` of `x`. It caches the keys and values of all rows."""

    def encode(self, source: lm.Tensor) -> list[tuple[lm.Tensor, lm.Tensor]]:
        """For a model with an encoder: the keys and values that each cross-attention reads."""
        raise NotImplementedError

    @abstractmethod
    def head(self, x: lm.Tensor) -> lm.Tensor:
        """From the last block's output to logits."""

    def attend(
        self, q: lm.Tensor, layer: int, cache: KVCache, scale: float, **extras: Any
    ) -> lm.Tensor:
        """Causal grouped-query attention to the cache, within the layer's window if it has one.

        `q` is `[kv_heads, group, tokens, head_dim]`, and the result `[tokens, heads * head_dim]`.
        `extras` are those of `attention`. A layer with a `bias` has no window.
        """
        kv_heads, group, tokens, _ = q.shape
        q = split(q, tensor=(0, 1), name="attention", optional=True)
        query_indices = cache.key_indices(layer, tokens)[:, None]
        k, v = cache.read(layer)
        if k.ndim > q.ndim:  # In a batch, each token has its own sequence's keys.
            q, query_indices = q[..., None, :], query_indices[:, None]
        key_indices, window = lm.arange(k.shape[-2]), self.config.windows[layer]
        mask = key_indices <= query_indices
        if window and window < self.context:
            mask = mask & (key_indices > query_indices - window)
        if (types := _tensor_core_types.get()) and tokens != 1:
            is_half = self.cache_dtype == lm.float16 or lm.bfloat16 not in types
            q, k, v = (x.astype(lm.float16 if is_half else lm.bfloat16) for x in (q, k, v))
        y, head_dim = attention(q, k, v, mask, scale, **extras).astype(lm.float32), v.shape[-1]
        y = y.reshape(kv_heads, group, tokens, head_dim)
        return y.transpose(2, 0, 1, 3).reshape(tokens, kv_heads * group * head_dim)

    def linear(self, x: lm.Tensor, name: str) -> lm.Tensor:
        """The linear layer `name`, with its adapter and its bias if it has them."""
        y = self.product(x, self.weights[f"{name}.weight"])
        if name in self.adapter:
            y = y + self.adapter[name].product(x)
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else y

    def product(self, x: lm.Tensor, matrix: Any) -> lm.Tensor:
        """`x @ matrix.T`, for a plain or a quantised matrix."""
        is_head = matrix is self.weights.get(HEAD)
        if is_head and isinstance(matrix, Quantized):
            # The head's errors go straight into the logits, and it runs for only one row of a
            # prompt, so 8-bit weights get 16-bit activations.
            return matrix.product(x, lm.int16 if matrix.codes.dtype == lm.int8 else lm.int8)
        if not isinstance(matrix, np.ndarray | lm.Tensor):
            return matrix.product(x)
        # A single row is bound by reading the matrix, so tensor cores would gain it nothing.
        is_for_tensor_cores = matrix.dtype in _tensor_core_types.get() and x.shape[0] != 1
        dtype = matrix.dtype if is_for_tensor_cores else getattr(lm, self.activations or "float32")
        rounded = x.astype(dtype).astype(lm.float32)
        return nn.linear(rounded, lm.asarray(matrix).astype(lm.float32))

    def layer_norm(self, x: lm.Tensor, name: str, eps: float) -> lm.Tensor:
        return lm.layer_norm(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"), eps=eps)

    def weight(self, name: str) -> lm.Tensor:
        # The cast is part of the graph, so the weight stays in memory at its stored width.
        return lm.asarray(self.weights[name]).astype(lm.float32)
