"""Llama: pre-normalised attention with rotary positions and grouped heads, then a gated MLP."""

from functools import cached_property

import lumora as lm
from lumora.models.checkpoints.config import Config
from lumora.models.layers.decoder import Decoder, by_outputs
from lumora.models.layers.memory import KVCache
from lumora.models.layers.rope import Rope


class Llama(Decoder):
    config: Config

    @cached_property
    def rope(self) -> Rope:
        return Rope(self.config.rope_frequencies, self.context)

    def block(self, x: lm.Tensor, layer: int, memory: KVCache, rows: slice) -> lm.Tensor:
        name = f"model.layers.{layer}"
        normed = self.rms_norm(x, f"{name}.input_layernorm")
        x = x[rows] + self.attention(normed, layer, memory, rows)
        return x + self.mlp(self.rms_norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")

    def head(self, x: lm.Tensor) -> lm.Tensor:
        return self.linear(self.rms_norm(x, "model.norm"), "lm_head")

    def attention(self, x: lm.Tensor, layer: int, memory: KVCache, rows: slice) -> lm.Tensor:
        name, config = f"model.layers.{layer}.self_attn", self.config
        heads, kv_heads, d = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        shape = x.shape[0], kv_heads, d
        k, v = (self.linear(x, f"{name}.{p}_proj").reshape(shape).transpose(1, 0, 2) for p in "kv")
        memory.store(self.rotate(k, "k", layer, memory), v, layer)

        q = self.linear(x[rows], f"{name}.q_proj")
        q = q.reshape(q.shape[0], kv_heads, heads // kv_heads, d).transpose(1, 2, 0, 3)
        q = self.rotate(q, "q", layer, memory)
        return self.linear(self.attend(q, layer, memory, config.attention_scale), f"{name}.o_proj")

    def rotate(self, x: lm.Tensor, kind: str, layer: int, memory: KVCache) -> lm.Tensor:
        """Queries (`"q"`) or keys (`"k"`) of `[..., tokens, d]`, as attention compares them."""
        return self.rope(x, memory)

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(by_outputs(lm.silu(gate) * up, "the MLP"), f"{name}.down_proj")

    def rms_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        scale = lm.rsqrt(lm.mean(x * x, axis=-1, keepdims=True) + self.config.rms_norm_eps)
        return x * scale * self.gain(name)

    def gain(self, name: str) -> lm.Tensor:
        return self.weight(f"{name}.weight")
