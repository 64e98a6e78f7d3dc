"""Llama: pre-norm blocks of grouped-query attention with rotary positions, and a gated MLP.

Most other language models are written as their differences from this one.
"""

from collections.abc import Callable
from functools import cached_property

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.activations import ACTIVATIONS
from lumora.models.layers.config import FULL, SLIDING, DecoderConfig, Shapes, linear_shapes
from lumora.models.layers.decoder import Decoder, column_parallel
from lumora.models.layers.kv_cache import KVCache
from lumora.models.layers.rope import Rope, read_rope


class LlamaConfig(DecoderConfig):
    """Names and defaults are those of Transformers' `LlamaConfig`.

    A family with sliding windows passes `is_sliding`, which says which layers have one when
    config.json has no `layer_types`.
    """

    takes_adapters = True
    qk_norm = False  # Whether each head's queries and keys are normalised before they are rotated.
    partial_rotary_factor: float | None = None  # Its default, in a family that has the setting.

    def __init__(self, settings: Settings, is_sliding: Callable[[int], bool] | None = None) -> None:
        settings.refuse("quantization_config", "per_layer_config")
        settings.only("is_causal", True)
        self.model_type = settings.get("model_type", "llama")
        self.vocab_size = settings.size("vocab_size")
        self.hidden_size = settings.size("hidden_size")
        self.intermediate_size = settings.size("intermediate_size")
        self.num_hidden_layers = layers = settings.count("num_hidden_layers")
        self.num_attention_heads = heads = settings.size("num_attention_heads")
        self.num_key_value_heads = settings.size("num_key_value_heads", heads)
        self.head_dim = settings.size("head_dim", self.hidden_size // heads)
        self.max_position_embeddings = settings.size("max_position_embeddings", 2048)
        self.rms_norm_eps = settings.number("rms_norm_eps", 1e-6)
        self.activation = ACTIVATIONS[settings.only("hidden_act", "silu", "swish")]
        self.qkv_bias = self.output_bias = settings.flag("attention_bias")
        self.mlp_bias = settings.flag("mlp_bias")
        self.tie_word_embeddings = settings.flag("tie_word_embeddings")
        divides = heads % self.num_key_value_heads == 0
        settings.expect(divides, "num_key_value_heads", f"a divisor of the {heads} attention heads")
        settings.expect(self.head_dim % 2 == 0, "head_dim", "even")
        self.attention_scale: float = self.head_dim**-0.5
        self.rope = read_rope(settings, self.head_dim, self.partial_rotary_factor)
        # Qwen's instructions for YaRN leave the checkpoint's limit as it was before scaling.
        self.max_position_embeddings = max(self.max_position_embeddings, self.rope.extended_context)

        if is_sliding is None:
            settings.only("sliding_window", None)
        pattern = [SLIDING if is_sliding and is_sliding(i) else FULL for i in range(layers)]
        types = settings.get("layer_types", pattern)
        is_valid = isinstance(types, list) and len(types) == layers
        is_valid = is_valid and all(x in (SLIDING, FULL) for x in types)
        settings.expect(is_valid, "layer_types", f"{SLIDING} or {FULL} for each of {layers} layers")
        self.windows = [settings.size("sliding_window") if x == SLIDING else None for x in types]

    def body_shapes(self) -> Shapes:
        for layer in range(self.num_hidden_layers):
            for name, shape in self.block_shapes(layer):
                yield f"model.layers.{layer}.{name}", shape
        yield "model.norm.weight", (self.hidden_size,)

    def block_shapes(self, layer: int) -> Shapes:
        yield "input_layernorm.weight", (self.hidden_size,)
        yield "post_attention_layernorm.weight", (self.hidden_size,)
        yield from self.attention_shapes(layer)
        yield from self.mlp_shapes(layer)

    def attention_shapes(self, layer: int) -> Shapes:
        hidden = self.hidden_size
        q_size = self.num_attention_heads * self.head_dim
        kv_size = self.num_key_value_heads * self.head_dim
        for name, outputs in (("q", q_size), ("k", kv_size), ("v", kv_size)):
            yield from linear_shapes(f"self_attn.{name}_proj", outputs, hidden, self.qkv_bias)
        yield from linear_shapes("self_attn.o_proj", hidden, q_size, self.output_bias)
        if self.qk_norm:
            yield "self_attn.q_norm.weight", (self.head_dim,)
            yield "self_attn.k_norm.weight", (self.head_dim,)

    def mlp_shapes(self, layer: int) -> Shapes:
        return gated_mlp_shapes("mlp", self.hidden_size, self.intermediate_size, self.mlp_bias)


def gated_mlp_shapes(name: str, hidden: int, intermediate: int, bias: bool = False) -> Shapes:
    yield from linear_shapes(f"{name}.gate_proj", intermediate, hidden, bias)
    yield from linear_shapes(f"{name}.up_proj", intermediate, hidden, bias)
    yield from linear_shapes(f"{name}.down_proj", hidden, intermediate, bias)


class Llama(Decoder):
    config: LlamaConfig

    def attention(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        name = f"model.layers.{layer}.self_attn"
        y = self.attend_heads(self.linear(x[rows], f"{name}.q_proj"), x, layer, cache)
        return self.linear(y, f"{name}.o_proj")

    def attend_heads(self, q: lm.Tensor, x: lm.Tensor, layer: int, cache: KVCache) -> lm.Tensor:
        """Caches the keys and values of `x`. Gives the heads' outputs for the projected `q`."""
        name, config, rope = f"model.layers.{layer}.self_attn", self.config, self.ropes[layer]
        kv_heads, head_dim = config.num_key_value_heads, config.head_dim
        group = config.num_attention_heads // kv_heads
        k, v = self.linear(x, f"{name}.k_proj"), self.linear(x, f"{name}.v_proj")
        q = q.reshape(q.shape[0], kv_heads, group, head_dim).transpose(1, 2, 0, 3)
        k = k.reshape(k.shape[0], kv_heads, head_dim).transpose(1, 0, 2)
        v = v.reshape(v.shape[0], kv_heads, head_dim).transpose(1, 0, 2)
        if config.qk_norm:
            q, k = self.rms_norm(q, f"{name}.q_norm"), self.rms_norm(k, f"{name}.k_norm")
        cache.write(layer, rope(k, cache), v)
        return self.attend(rope(q, cache), layer, cache, config.attention_scale)

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        y = column_parallel(self.config.activation(gate) * up, "the MLP")
        return self.linear(y, f"{name}.down_proj")

    def block(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        name = f"model.layers.{layer}"
        normed = self.rms_norm(x, f"{name}.input_layernorm")
        x = x[rows] + self.attention(normed, layer, cache, rows)
        return x + self.mlp(self.rms_norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")

    def head(self, x: lm.Tensor) -> lm.Tensor:
        return self.linear(self.rms_norm(x, "model.norm"), "lm_head")

    def rms_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        return lm.rms_norm(x, self.weight(f"{name}.weight"), eps=self.config.rms_norm_eps)

    @cached_property
    def ropes(self) -> list[Rope]:
        """Each layer's rotary embedding."""
        return [Rope(self.config.rope, self.context)] * self.config.num_hidden_layers
