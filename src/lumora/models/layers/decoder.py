"""What all families share: a stack of blocks, causal attention over a cache, and products."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora import nn
from lumora.distributed import split
from lumora.models.checkpoints.config import DecoderConfig
from lumora.models.layers.memory import KVCache

# The most tokens in one step: enough to reuse each weight well, with activations that stay small.
CHUNK = 256


def by_outputs(x: lm.Tensor, name: str) -> lm.Tensor:
    """On a mesh, each tensor rank has some of the last axis, and only the weights for those."""
    return split(x, tensor=-1, name=name, optional=True)


class LowRank(NamedTuple):
    """What an adapter adds to a matrix: `scale * b @ a`, which is never formed."""

    a: lm.Tensor | NDArray[Any]
    b: lm.Tensor | NDArray[Any]
    scale: float

    def product(self, x: lm.Tensor) -> lm.Tensor:
        return (x @ lm.asarray(self.a).mT * self.scale) @ lm.asarray(self.b).mT


class Decoder:
    """A matrix that is not an array is quantised, and has its own `product` and `rows`."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Mapping[str, Any],
        context: int,
        kv_cache: str = "float32",
        activations: str = "float32",
        adapter: Mapping[str, LowRank] | None = None,
    ) -> None:
        self.config, self.weights, self.adapter = config, weights, adapter or {}
        self.cache_dtype, self.activations = getattr(lm, kv_cache), getattr(lm, activations)
        self.context = context

    def step(self, tokens: lm.Tensor, memory: KVCache) -> lm.Tensor:
        """The logits of the last token, `[1, vocabulary]`."""
        return by_outputs(
            self.head(self.decoder(tokens, memory, slice(-1, None))), "the vocabulary"
        )

    def logits(self, tokens: lm.Tensor, memory: KVCache) -> lm.Tensor:
        """The logits of every token, `[tokens, vocabulary]`."""
        return by_outputs(self.head(self.decoder(tokens, memory)), "the vocabulary")

    def decoder(self, tokens: lm.Tensor, memory: KVCache, wanted: slice = slice(None)) -> lm.Tensor:
        """The last layer needs only the keys and values of the rows that are not `wanted`."""
        x, last = self.embed(tokens, memory), self.config.num_hidden_layers - 1
        x = split(by_outputs(x, "the embedding"), tensor=None)
        for layer in range(last + 1):
            x = self.block(x, layer, memory, wanted if layer == last else slice(None))
        return x

    def embed(self, tokens: lm.Tensor, memory: KVCache) -> lm.Tensor:
        table = self.weights[self.config.embedding]
        if isinstance(table, np.ndarray):
            return lm.asarray(table)[tokens].astype(lm.float32)
        return table.rows(tokens)

    def block(self, x: lm.Tensor, layer: int, memory: KVCache, rows: slice) -> lm.Tensor:
        """One layer's result for these `rows` of `x`. It stores the keys and values of all."""
        raise NotImplementedError

    def head(self, x: lm.Tensor) -> lm.Tensor:
        raise NotImplementedError

    def attend(self, q: lm.Tensor, layer: int, memory: KVCache, scale: float) -> lm.Tensor:
        """From queries of `[kv_heads, group, tokens, d]` to `[tokens, heads * d]`."""
        kv_heads, group, tokens, d = q.shape
        q = split(q, tensor=(0, 1), name="attention", optional=True)
        positions, (k, v) = memory.positions(tokens)[:, None], memory.recall(layer)
        if k.ndim > q.ndim:  # Each token has keys of its own.
            q, positions = q[..., None, :], positions[:, None]
        is_seen = lm.arange(k.shape[-2]) <= positions
        if (window := self.config.windows[layer]) and window < self.context:
            is_seen = is_seen & (lm.arange(k.shape[-2]) > positions - window)
        mixed = nn.attention(q, k, v, mask=is_seen, scale=scale, check_empty_rows=False)
        mixed = mixed.reshape(kv_heads, group, tokens, d)
        return mixed.transpose(2, 0, 1, 3).reshape(tokens, kv_heads * group * d)

    def linear(self, x: lm.Tensor, name: str) -> lm.Tensor:
        y = self.product(x, self.weights[f"{name}.weight"])
        if name in self.adapter:
            y = y + self.adapter[name].product(x)
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else y

    def product(self, x: lm.Tensor, matrix: Any) -> lm.Tensor:
        if not isinstance(matrix, np.ndarray | lm.Tensor):
            return matrix.product(x)
        wide = lm.asarray(matrix).astype(lm.float32)
        return x.astype(self.activations).astype(lm.float32) @ wide.mT

    def layer_norm(self, x: lm.Tensor, name: str, eps: float) -> lm.Tensor:
        return lm.layer_norm(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"), eps=eps)

    def weight(self, name: str) -> lm.Tensor:
        # The cast is part of the graph, so the weight stays in memory at its stored width.
        return lm.asarray(self.weights[name]).astype(lm.float32)
