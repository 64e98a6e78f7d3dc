"""Gemma 3: Llama with local and global layers, and a norm on both sides of attention and MLP."""

from functools import cached_property

import lumora as lm
from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.activations import ACTIVATIONS, TANH_GELUS
from lumora.models.layers.config import FULL, SLIDING, Shapes
from lumora.models.layers.kv_cache import KVCache
from lumora.models.layers.rope import Rope, read_rope


class Gemma3Config(LlamaConfig):
    qk_norm = True

    def __init__(self, settings: Settings) -> None:
        # The larger checkpoints state only what differs from these.
        settings = settings.with_defaults(
            vocab_size=262208,
            hidden_size=2304,
            intermediate_size=9216,
            num_hidden_layers=26,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=256,
            max_position_embeddings=131072,
            sliding_window=4096,
            tie_word_embeddings=True,
        )
        settings.refuse("mlp_bias", "attn_logit_softcapping", "use_bidirectional_attention")
        ropes = settings.section("rope_parameters")
        is_by_type = set(ropes.values) <= {FULL, SLIDING}
        settings.expect(is_by_type, "rope_parameters", f"given for {FULL} and for {SLIDING}")
        # Transformers starts from a stated `rope_type`, which the older key `type` cannot overrule.
        global_rope = ropes.section(FULL).values if ropes.values else {"rope_type": "default"}
        # Transformers always truncates YaRN's ramp here, whatever a layer type's settings say.
        truncated = {"truncate": True}
        as_llama = settings.with_values(
            rope_parameters=global_rope | settings.section("rope_scaling").values | truncated,
            rope_theta=settings.number("rope_theta", 1e6),
            rope_scaling=None,
            # Some checkpoints have these, which Gemma does not read.
            hidden_act=None,
            original_max_position_embeddings=None,
        )
        period = settings.size("sliding_window_pattern", 6)
        super().__init__(as_llama, lambda layer: (layer + 1) % period != 0)
        local = {
            "rope_parameters": ropes.section(SLIDING).values | truncated,
            "rope_theta": settings.number("rope_local_base_freq", 1e4),
            "max_position_embeddings": settings.get("max_position_embeddings"),
        }
        self.local_rope = read_rope(Settings(settings.path, local), self.head_dim)
        self.activation = ACTIVATIONS[settings.only("hidden_activation", *TANH_GELUS)]
        self.attention_scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
        is_capped = settings.get("final_logit_softcapping") is not None
        self.logit_cap = settings.number("final_logit_softcapping") if is_capped else None

    def block_shapes(self, layer: int) -> Shapes:
        yield from super().block_shapes(layer)
        yield "pre_feedforward_layernorm.weight", (self.hidden_size,)
        yield "post_feedforward_layernorm.weight", (self.hidden_size,)


class Gemma3MultimodalConfig(Gemma3Config):
    """The language model of a checkpoint that also has a vision tower, as those from 4B do."""

    takes_adapters = False

    def __init__(self, settings: Settings) -> None:
        settings.refuse("quantization_config")
        text, is_tied = settings.section("text_config"), settings.get("tie_word_embeddings", True)
        super().__init__(text.with_values(model_type="gemma3", tie_word_embeddings=is_tied))
        self.logit_cap = None  # Transformers caps the logits only in the class for text alone.

    def checkpoint_name(self, weights: Weights, name: str) -> str:
        if "model.language_model.norm.weight" in weights:
            return name.replace("model.", "model.language_model.", 1)
        return f"language_model.{name}"


class Gemma3(Llama):
    config: Gemma3Config

    def embed(self, tokens: lm.Tensor, cache: KVCache) -> lm.Tensor:
        return super().embed(tokens, cache) * self.config.hidden_size**0.5

    def block(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        name = f"model.layers.{layer}"
        y = self.attention(self.rms_norm(x, f"{name}.input_layernorm"), layer, cache, rows)
        x = x[rows] + self.rms_norm(y, f"{name}.post_attention_layernorm")
        y = self.mlp(self.rms_norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return x + self.rms_norm(y, f"{name}.post_feedforward_layernorm")

    def head(self, x: lm.Tensor) -> lm.Tensor:
        logits, cap = super().head(x), self.config.logit_cap
        return lm.tanh(logits / cap) * cap if cap else logits

    def rms_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        return lm.rms_norm(x, 1 + self.weight(f"{name}.weight"), eps=self.config.rms_norm_eps)

    @cached_property
    def ropes(self) -> list[Rope]:
        local_rope = Rope(self.config.local_rope, self.context)
        global_rope = Rope(self.config.rope, self.context)
        return [local_rope if window else global_rope for window in self.config.windows]
