"""GPT-2: learned positions, layer norms, and one projection for queries, keys and values."""

from typing import Any

from numpy.typing import NDArray

import lumora as lm
from lumora.models.checkpoints.config import HEAD, DecoderConfig, Shapes, layer_norm, linear
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.activations import gelu
from lumora.models.layers.decoder import Decoder, by_outputs
from lumora.models.layers.memory import KVCache

_POSITIONS = "wpe.weight"
# Transformers also takes the names that other families use, and prefers them.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class GPT2Config(DecoderConfig):
    """Names and defaults are those of Transformers' `GPT2Config`."""

    model_type, embedding = "gpt2", "wte.weight"

    def __init__(self, settings: Settings) -> None:
        aliased = {own: settings.get(alias, settings.get(own)) for alias, own in _ALIASES.items()}
        settings = Settings(settings.path, settings.values | aliased)
        settings.only("quantization_config", None)
        settings.only("per_layer_config", {})
        settings.only("add_cross_attention", False)
        settings.only("is_causal", True)
        activations = "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"
        self.is_tanh_gelu = settings.only("activation_function", *activations) != "gelu"
        self.vocab_size = settings.size("vocab_size", 50257)
        self.hidden_size = settings.size("n_embd", 768)
        self.intermediate_size = settings.size("n_inner", 4 * self.hidden_size)
        self.num_hidden_layers = layers = settings.count("n_layer", 12)
        self.num_attention_heads = self.num_key_value_heads = heads = settings.size("n_head", 12)
        settings.expect(self.hidden_size % heads == 0, "n_head", "a divisor of n_embd")
        self.head_dim = self.hidden_size // heads
        self.max_position_embeddings = settings.size("n_positions", 1024)
        self.layer_norm_epsilon = settings.number("layer_norm_epsilon", 1e-5)
        self.tie_word_embeddings = settings.only("tie_word_embeddings", True, False)
        self.windows = [None] * layers
        scale = self.head_dim**-0.5 if settings.only("scale_attn_weights", True, False) else 1.0
        by_depth = settings.flag("scale_attn_by_inverse_layer_idx")
        self.attention_scales = [scale / (i + 1) if by_depth else scale for i in range(layers)]

    def may_quantize(self, name: str) -> bool:
        return name != _POSITIONS

    def share(self, name: str) -> float:
        return float(name not in (self.embedding, _POSITIONS))

    def _body(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        yield _POSITIONS, (self.max_position_embeddings, hidden)
        for name in (f"h.{layer}" for layer in range(self.num_hidden_layers)):
            yield from layer_norm(f"{name}.ln_1", hidden)
            yield from linear(f"{name}.attn.c_attn", 3 * hidden, hidden)
            yield from linear(f"{name}.attn.c_proj", hidden, hidden)
            yield from layer_norm(f"{name}.ln_2", hidden)
            yield from linear(f"{name}.mlp.c_fc", inner, hidden)
            yield from linear(f"{name}.mlp.c_proj", hidden, inner)
        yield from layer_norm("ln_f", hidden)

    def _stored_name(self, weights: Weights, name: str) -> str:
        # OpenAI's own files have no prefix, and those that Transformers saves do.
        is_bare = name == HEAD or "ln_f.weight" in weights
        return name if is_bare else f"transformer.{name}"

    def _view(self, weights: Weights, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name.startswith("h."):  # These matrices are stored as [inputs, outputs].
            return super()._view(weights, name, shape[::-1]).T
        return super()._view(weights, name, shape)


class GPT2(Decoder):
    config: GPT2Config

    def embed(self, tokens: lm.Tensor, memory: KVCache) -> lm.Tensor:
        positions = memory.rows_of(self.weight(_POSITIONS), tokens.shape[0])
        return super().embed(tokens, memory) + positions

    def block(self, x: lm.Tensor, layer: int, memory: KVCache, rows: slice) -> lm.Tensor:
        name = f"h.{layer}"
        x = x[rows] + self.attention(self.norm(x, f"{name}.ln_1"), layer, memory, rows)
        inner = self.linear(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        inner = by_outputs(gelu(inner, approximate=self.config.is_tanh_gelu), "the MLP")
        return x + self.linear(inner, f"{name}.mlp.c_proj")

    def head(self, x: lm.Tensor) -> lm.Tensor:
        return self.linear(self.norm(x, "ln_f"), "lm_head")

    def attention(self, x: lm.Tensor, layer: int, memory: KVCache, rows: slice) -> lm.Tensor:
        name, config = f"h.{layer}.attn", self.config
        shape = x.shape[0], 3, config.num_attention_heads, config.head_dim
        q, k, v = self.linear(x, f"{name}.c_attn").reshape(shape).transpose(1, 2, 0, 3)
        memory.store(k, v, layer)
        mixed = self.attend(q[:, None, rows], layer, memory, config.attention_scales[layer])
        return self.linear(mixed, f"{name}.c_proj")

    def norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        return self.layer_norm(x, name, self.config.layer_norm_epsilon)
