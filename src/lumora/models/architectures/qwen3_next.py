"""Qwen3-Next and Qwen3.5: most layers mix tokens by the gated delta rule, with a recurrent state.

The other layers have attention with an output gate. Each mixture of experts also has a shared
expert, which every token goes through.
"""

from typing import Any

import lumora as lm
from lumora.models.architectures.llama import gated_mlp_shapes
from lumora.models.architectures.mixtral import ExpertsConfig, Mixtral
from lumora.models.architectures.qwen import sparse_layers
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.config import (
    FULL,
    LINEAR,
    NO_KV,
    KVShape,
    Shapes,
    StateShapes,
    linear_shapes,
)
from lumora.models.layers.delta_rule import (
    causal_conv,
    chained_conv,
    chained_delta_rule,
    gated_delta_rule,
)
from lumora.models.layers.kv_cache import KVCache

_L2_NORM_EPS = 1e-6
# The few outputs of these matrices scale whole heads or experts, so they are not quantised.
_GATES = tuple(
    f".{x}.weight" for x in ("in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate")
)
_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


class Qwen3NextConfig(ExpertsConfig):
    """Names and defaults are those of Transformers.

    `gguf_layout` is set for a GGUF file, whose matrices cannot be reordered once quantised. It is
    "split" if q, k, v and z have Qwen3.5's two matrices, and "tiled" if the value heads are also
    in llama.cpp's order: the first of each key head, then the second of each, and so on.
    """

    qk_norm, partial_rotary_factor = True, 0.25
    fuses_projections = True  # Whether z is projected with q, k and v, and a with b.

    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(**_DEFAULTS)
        settings.refuse("use_sliding_window")
        settings.only("attn_output_gate", True)
        settings.only("output_gate_type", "swish", "silu")
        super().__init__(settings, has_window=False)
        self.moe_intermediate_size = settings.size("moe_intermediate_size", 512)
        self.shared_expert_intermediate_size = settings.size("shared_expert_intermediate_size", 512)
        self.norm_topk_prob = settings.flag("norm_topk_prob", default=True)
        self.sparse_layers = sparse_layers(settings, self.num_hidden_layers)

        layers, interval = self.num_hidden_layers, settings.size("full_attention_interval", 4)
        pattern = [LINEAR if (i + 1) % interval else FULL for i in range(layers)]
        self.layer_types = settings.get("layer_types", pattern)
        is_valid = isinstance(self.layer_types, list) and len(self.layer_types) == layers
        is_valid = is_valid and all(x in (LINEAR, FULL) for x in self.layer_types)
        settings.expect(is_valid, "layer_types", f"{LINEAR} or {FULL} for each of {layers} layers")
        self.conv_kernel = settings.size("linear_conv_kernel_dim", 4)
        settings.expect(self.conv_kernel > 1, "linear_conv_kernel_dim", "at least 2")
        self.key_dim = settings.size("linear_key_head_dim", 128)
        self.value_dim = settings.size("linear_value_head_dim", 128)
        self.key_heads = settings.size("linear_num_key_heads", 16)
        self.value_heads = settings.size("linear_num_value_heads", 32)
        multiple = f"a multiple of the {self.key_heads} key heads"
        settings.expect(self.value_heads % self.key_heads == 0, "linear_num_value_heads", multiple)
        self.conv_dim = 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

        self.gguf_layout = settings.only("gguf_layout", None, "fused", "split", "tiled")
        self.fuses_qkvz = self.fuses_projections and self.gguf_layout in (None, "fused")
        # The value heads as two axes, and the key heads to broadcast against them.
        group, order = self.value_heads // self.key_heads, -1 if self.gguf_layout == "tiled" else 1
        self.value_axes = (self.key_heads, group)[::order]
        self.key_axes = (self.key_heads, 1)[::order]

    def kv_shapes(self) -> list[KVShape]:
        each = zip(super().kv_shapes(), self.layer_types, strict=True)
        return [NO_KV if kind == LINEAR else shape for shape, kind in each]

    def state_shapes(self) -> list[StateShapes]:
        past = self.conv_kernel - 1, self.conv_dim
        state = *self.value_axes, self.key_dim, self.value_dim
        return [[past, state] if kind == LINEAR else [] for kind in self.layer_types]

    def attention_shapes(self, layer: int) -> Shapes:
        if self.layer_types[layer] == LINEAR:
            yield from ((f"linear_attn.{name}", shape) for name, shape in self._linear_shapes())
            return
        for name, (outputs, *inputs) in super().attention_shapes(layer):
            # Each head's query is followed by its gate.
            yield name, (2 * outputs if ".q_proj." in name else outputs, *inputs)

    def mlp_shapes(self, layer: int) -> Shapes:
        yield from super().mlp_shapes(layer)
        if layer in self.sparse_layers:
            hidden, intermediate = self.hidden_size, self.shared_expert_intermediate_size
            yield from gated_mlp_shapes("mlp.shared_expert", hidden, intermediate)
            yield "mlp.shared_expert_gate.weight", (1, hidden)

    def may_quantize(self, name: str) -> bool:
        is_exact = name.endswith(_GATES) and not self.gguf_layout
        return super().may_quantize(name) and not is_exact

    def _linear_shapes(self) -> Shapes:
        heads, values = self.value_heads, self.value_heads * self.value_dim
        qkv, z = self.conv_dim, values
        projections = {"qkvz": qkv + z} if self.fuses_qkvz else {"qkv": qkv, "z": z}
        projections |= {"ba": 2 * heads} if self.fuses_projections else {"b": heads, "a": heads}
        for name, outputs in projections.items():
            yield from linear_shapes(f"in_proj_{name}", outputs, self.hidden_size, bias=False)
        yield "conv1d.weight", (self.conv_dim, 1, self.conv_kernel)
        yield "dt_bias", (heads,)
        yield "A_log", (heads,)
        yield "norm.weight", (self.value_dim,)
        yield "out_proj.weight", (self.hidden_size, values)


class Qwen35Config(Qwen3NextConfig):
    """The language model, alone or in a checkpoint that also has a vision tower.

    Its multimodal RoPE has three position axes. For text they are equal, so plain RoPE matches.
    """

    fuses_projections = False

    def __init__(self, settings: Settings) -> None:
        model_type: str = settings.get("model_type")
        if not model_type.endswith("_text"):
            settings.refuse("quantization_config")
            is_tied = settings.flag("tie_word_embeddings")
            settings = settings.section("text_config").with_values(
                model_type=model_type, tie_word_embeddings=is_tied
            )
        is_sparse = "moe" in model_type
        defaults: dict[str, Any] = {"num_hidden_layers": 40, "num_experts": 256}
        if not is_sparse:
            defaults = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288}
            defaults |= {"num_key_value_heads": 4}
        settings = settings.with_defaults(vocab_size=248320, num_experts_per_tok=8, **defaults)
        super().__init__(settings)
        # Transformers reads no setting for these: all layers have experts, or none.
        self.sparse_layers = list(range(self.num_hidden_layers)) if is_sparse else []
        self.norm_topk_prob = True

    def checkpoint_name(self, weights: Weights, name: str) -> str:
        is_nested = "model.language_model.norm.weight" in weights
        return name.replace("model.", "model.language_model.", 1) if is_nested else name


class Qwen3Next(Mixtral):
    config: Qwen3NextConfig

    def attention(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        if self.config.layer_types[layer] == LINEAR:
            return self.gated_delta_net(x, layer, cache, rows)
        name, config = f"model.layers.{layer}.self_attn", self.config
        both = self.linear(x[rows], f"{name}.q_proj")
        both = both.reshape(both.shape[0], config.num_attention_heads, 2, config.head_dim)
        y = self.attend_heads(both[:, :, 0], x, layer, cache)
        return self.linear(y * lm.sigmoid(both[:, :, 1]).reshape(y.shape), f"{name}.o_proj")

    def gated_delta_net(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        name, config = f"model.layers.{layer}.linear_attn", self.config
        past, state = cache.read_state(layer, config.state_shapes()[layer])
        (qkv, z), (b, a) = self._project_qkv_z(x, name), self._project_b_a(x, name)
        kernel = self.weight(f"{name}.conv1d.weight")[:, 0]
        offsets = cache.states.offsets if cache.states else None
        if offsets is None:
            qkv, past = causal_conv(cache.by_sequence(qkv), past, kernel)
        else:
            qkv, past = chained_conv(qkv, past, kernel, offsets)
        qkv, keys, steps = lm.silu(qkv), config.key_heads * config.key_dim, qkv.shape[:2]
        q, k = (
            _l2_norm(qkv[..., start : start + keys].reshape(*steps, *config.key_axes, -1))
            for start in (0, keys)
        )
        v = qkv[..., 2 * keys :].reshape(*steps, *config.value_axes, config.value_dim)
        step_size = lm.softplus(a + self.weight(f"{name}.dt_bias"))
        g = -lm.exp(self.weight(f"{name}.A_log")) * step_size
        g, beta = (each.reshape(*steps, *config.value_axes) for each in (g, lm.sigmoid(b)))
        inputs = q * config.key_dim**-0.5, k, v, g, beta
        if offsets is None:
            y, state = gated_delta_rule(state, *inputs)
        else:
            y, state = chained_delta_rule(state, *inputs, offsets=offsets)
        cache.write_state(layer, past, state)
        y, z = y.reshape(x.shape[0], config.value_heads, config.value_dim)[rows], z[rows]
        y = super().rms_norm(y, f"{name}.norm").reshape(z.shape) * lm.silu(z)
        return self.linear(y, f"{name}.out_proj")

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        y = super().mlp(x, name)
        if name not in self.experts:
            return y
        gate = lm.sigmoid(self.linear(x, f"{name}.shared_expert_gate"))
        return y + gate * super().mlp(x, f"{name}.shared_expert")

    def rms_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        return lm.rms_norm(x, 1 + self.weight(f"{name}.weight"), eps=self.config.rms_norm_eps)

    def _project_qkv_z(self, x: lm.Tensor, name: str) -> tuple[lm.Tensor, lm.Tensor]:
        config = self.config
        if not config.fuses_qkvz:
            return self.linear(x, f"{name}.in_proj_qkv"), self.linear(x, f"{name}.in_proj_z")
        values = config.value_heads // config.key_heads * config.value_dim
        sizes = config.key_dim, config.key_dim, values, values
        *qkv, z = _split_each_head(self.linear(x, f"{name}.in_proj_qkvz"), config.key_heads, sizes)
        return lm.concat(qkv, axis=-1), z

    def _project_b_a(self, x: lm.Tensor, name: str) -> list[lm.Tensor]:
        config = self.config
        if not config.fuses_projections:
            return [self.linear(x, f"{name}.in_proj_{part}") for part in "ba"]
        sizes = (config.value_heads // config.key_heads,) * 2
        return _split_each_head(self.linear(x, f"{name}.in_proj_ba"), config.key_heads, sizes)


def _split_each_head(x: lm.Tensor, heads: int, sizes: tuple[int, ...]) -> list[lm.Tensor]:
    """`x` has parts of these sizes for one head after another. Gives each part of all heads."""
    tokens, start, parts = x.shape[0], 0, []
    for size in sizes:
        part = x.reshape(tokens, heads, sum(sizes))[..., start : start + size]
        parts.append(part.reshape(tokens, heads * size))
        start += size
    return parts


def _l2_norm(x: lm.Tensor) -> lm.Tensor:
    return x / lm.sqrt(lm.sum(x * x, axis=-1, keepdims=True) + _L2_NORM_EPS)
