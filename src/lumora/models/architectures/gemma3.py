"""Gemma 3: local and global layers in turns, with a norm before and after each part."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import lumora as lm
from lumora.models.architectures.llama import Llama
from lumora.models.checkpoints.config import FULL, SLIDING, Config, Shapes
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers import rope
from lumora.models.layers.activations import gelu
from lumora.models.layers.decoder import by_outputs
from lumora.models.layers.memory import KVCache


class Gemma3Config(Config):
    # The larger checkpoints state only what differs from these.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    refused_flags = ("mlp_bias",)

    def _read(self, settings: Settings) -> None:
        settings.only("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        settings.only("attn_logit_softcapping", None)
        settings.only("use_bidirectional_attention", False)
        ropes = settings.section("rope_parameters")
        is_by_kind = set(ropes.values) <= {FULL, SLIDING}
        settings.expect(is_by_kind, "rope_parameters", f"given for {FULL} and for {SLIDING}")
        # Transformers starts from a stated `rope_type`, which the older key `type` cannot overrule.
        far = ropes.section(FULL).values if ropes.values else {"rope_type": "default"}
        changes = {
            "rope_parameters": far | settings.section("rope_scaling").values,
            "rope_theta": settings.number("rope_theta", 1e6),
            "rope_scaling": None,
            # Some checkpoints have these, which Gemma does not read.
            "hidden_act": None,
            "original_max_position_embeddings": None,
        }
        super()._read(Settings(settings.path, settings.values | changes))
        near = {
            "rope_parameters": ropes.section(SLIDING).values,
            "rope_theta": settings.number("rope_local_base_freq", 1e4),
            "max_position_embeddings": self.max_position_embeddings,
        }
        self.local_frequencies = rope.frequencies(Settings(settings.path, near), self.head_dim)
        self.attention_scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
        is_capped = settings.get("final_logit_softcapping") is not None
        self.logit_cap = settings.number("final_logit_softcapping") if is_capped else None

    def _windows(self, settings: Settings) -> list[int | None]:
        period = settings.size("sliding_window_pattern", 6)
        return self._sliding(settings, lambda layer: (layer + 1) % period != 0)

    def _layer(self, layer: int) -> Shapes:
        yield from super()._layer(layer)
        for kind in "qk":
            yield f"self_attn.{kind}_norm.weight", (self.head_dim,)
        for place in ("pre", "post"):
            yield f"{place}_feedforward_layernorm.weight", (self.hidden_size,)


class Gemma3TextPart(Gemma3Config):
    """The language model of a checkpoint that also has a vision tower, as those from 4B do."""

    takes_adapters = False

    def __init__(self, settings: Settings) -> None:
        settings.only("quantization_config", None)
        outer = {"model_type": "gemma3"}
        outer["tie_word_embeddings"] = settings.get("tie_word_embeddings", True)
        super().__init__(Settings(settings.path, settings.section("text_config").values | outer))
        self.logit_cap = None  # Transformers caps the logits only in the class for text alone.

    def _stored_name(self, weights: Weights, name: str) -> str:
        if "model.language_model.norm.weight" in weights:
            return name.replace("model.", "model.language_model.", 1)
        return f"language_model.{name}"


class Gemma3(Llama):
    config: Gemma3Config

    @cached_property
    def local_rope(self) -> rope.Rope:
        return rope.Rope(self.config.local_frequencies, self.context)

    def embed(self, tokens: lm.Tensor, memory: KVCache) -> lm.Tensor:
        return super().embed(tokens, memory) * self.config.hidden_size**0.5

    def block(self, x: lm.Tensor, layer: int, memory: KVCache, rows: slice) -> lm.Tensor:
        name = f"model.layers.{layer}"
        y = self.attention(self.rms_norm(x, f"{name}.input_layernorm"), layer, memory, rows)
        x = x[rows] + self.rms_norm(y, f"{name}.post_attention_layernorm")
        y = self.mlp(self.rms_norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return x + self.rms_norm(y, f"{name}.post_feedforward_layernorm")

    def head(self, x: lm.Tensor) -> lm.Tensor:
        logits, cap = super().head(x), self.config.logit_cap
        return lm.tanh(logits / cap) * cap if cap else logits

    def rotate(self, x: lm.Tensor, kind: str, layer: int, memory: KVCache) -> lm.Tensor:
        turn = self.local_rope if self.config.windows[layer] else self.rope
        return turn(self.rms_norm(x, f"model.layers.{layer}.self_attn.{kind}_norm"), memory)

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        inner = by_outputs(gelu(gate, approximate=True) * up, "the MLP")
        return self.linear(inner, f"{name}.down_proj")

    def gain(self, name: str) -> lm.Tensor:
        return 1 + super().gain(name)
