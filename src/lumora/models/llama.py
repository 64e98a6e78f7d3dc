"""Llama: pre-normalised attention with rotary positions and grouped heads, then a gated MLP."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

import lumora as lm
from lumora.models.config import EMBEDDING, Config
from lumora.models.quantized import Quantized
from lumora.models.rope import Rope


class LowRank(NamedTuple):
    """What an adapter adds to a matrix: `scale * b @ a`, which is never formed."""

    a: lm.Tensor | NDArray[Any]
    b: lm.Tensor | NDArray[Any]
    scale: float

    def product(self, x: lm.Tensor) -> lm.Tensor:
        return (x @ lm.asarray(self.a).mT * self.scale) @ lm.asarray(self.b).mT


class Llama:
    """In every method, `length` counts the positions so far, these tokens included."""

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, NDArray[Any] | Quantized],
        context: int,
        kv_cache: str = "float32",
        activations: str = "float32",
        adapter: Mapping[str, LowRank] | None = None,
    ) -> None:
        self.config, self.weights, self.adapter = config, weights, adapter or {}
        self.cache_dtype, self.activations = getattr(lm, kv_cache), getattr(lm, activations)
        self.rope = Rope(config.rope_frequencies, context)
        shape = (config.num_key_value_heads, context, config.head_dim)
        layers = range(config.num_hidden_layers)
        self.keys = [lm.State.zeros(shape, self.cache_dtype) for _ in layers]
        self.values = [lm.State.zeros(shape, self.cache_dtype) for _ in layers]

    def step(self, tokens: lm.Tensor, length: int) -> lm.Tensor:
        """The logits of the last token, `[1, vocabulary]`."""
        return self.head(self.decoder(tokens, length, slice(-1, None)))

    def logits(self, tokens: lm.Tensor, length: int) -> lm.Tensor:
        """The logits of every token, `[tokens, vocabulary]`."""
        return self.head(self.decoder(tokens, length))

    def decoder(self, tokens: lm.Tensor, length: int, wanted: slice = slice(None)) -> lm.Tensor:
        """The last layer needs only the keys and values of the rows that are not `wanted`."""
        x, last = self.embed(tokens), self.config.num_hidden_layers - 1
        for layer in range(last + 1):
            name, rows = f"model.layers.{layer}", wanted if layer == last else slice(None)
            normed = self.rms_norm(x, f"{name}.input_layernorm")
            self.remember(normed, layer, length)
            x = x[rows] + self.attention(normed[rows], layer, length)
            x = x + self.mlp(self.rms_norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        return x

    def embed(self, tokens: lm.Tensor) -> lm.Tensor:
        table = self.weights[EMBEDDING]
        if isinstance(table, Quantized):
            return table.rows(tokens)
        return lm.asarray(table)[tokens].astype(lm.float32)

    def head(self, x: lm.Tensor) -> lm.Tensor:
        return self.linear(self.rms_norm(x, "model.norm"), "lm_head")

    def remember(self, x: lm.Tensor, layer: int, length: int) -> None:
        name, config, tokens = f"model.layers.{layer}.self_attn", self.config, x.shape[0]
        shape = tokens, config.num_key_value_heads, config.head_dim
        k, v = (self.linear(x, f"{name}.{p}_proj").reshape(shape).transpose(1, 0, 2) for p in "kv")
        self.store(self.rope(k, length), v, layer, length)

    def store(self, k: lm.Tensor, v: lm.Tensor, layer: int, length: int) -> None:
        positions = lm.arange(length - k.shape[1], length)
        for state, new in ((self.keys[layer], k), (self.values[layer], v)):
            state.value = state.value.at[:, positions].set(new.astype(self.cache_dtype))

    def recall(self, layer: int, length: int) -> list[lm.Tensor]:
        """The keys and the values so far, each `[kv_heads, 1, length, d]`."""
        states = self.keys[layer], self.values[layer]
        return [state.value[:, None, :length].astype(lm.float32) for state in states]

    def attention(self, x: lm.Tensor, layer: int, length: int) -> lm.Tensor:
        name, config, tokens = f"model.layers.{layer}.self_attn", self.config, x.shape[0]
        heads, kv_heads, d = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        q = self.linear(x, f"{name}.q_proj").reshape(tokens, kv_heads, heads // kv_heads, d)
        q = self.rope(q.transpose(1, 2, 0, 3), length)  # [kv_heads, group, tokens, d]
        positions = lm.arange(length - tokens, length)
        k, v = self.recall(layer, length)

        scores = q @ k.mT * d**-0.5
        scores = lm.where(lm.arange(length) <= positions[:, None], scores, -math.inf)
        mixed = (lm.softmax(scores, axis=-1) @ v).transpose(2, 0, 1, 3)
        return self.linear(mixed.reshape(tokens, heads * d), f"{name}.o_proj")

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(lm.silu(gate) * up, f"{name}.down_proj")

    def rms_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        scale = lm.rsqrt(lm.mean(x * x, axis=-1, keepdims=True) + self.config.rms_norm_eps)
        return x * scale * self.weight(f"{name}.weight")

    def linear(self, x: lm.Tensor, name: str) -> lm.Tensor:
        matrix = self.weights[f"{name}.weight"]
        if isinstance(matrix, Quantized):
            y = matrix.product(x)
        else:
            y = x.astype(self.activations).astype(lm.float32) @ self.weight(f"{name}.weight").mT
        if name in self.adapter:
            y = y + self.adapter[name].product(x)
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else y

    def weight(self, name: str) -> lm.Tensor:
        # The cast is part of the graph, so the weight stays in memory at its stored width.
        return lm.asarray(self.weights[name]).astype(lm.float32)
