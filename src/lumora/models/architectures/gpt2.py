"""GPT-2: learned positions, layer norms, and one projection for queries, keys and values."""

from typing import Any

from numpy.typing import NDArray

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.activations import ACTIVATIONS, TANH_GELUS
from lumora.models.layers.config import (
    HEAD,
    DecoderConfig,
    Shapes,
    layer_norm_shapes,
    linear_shapes,
)
from lumora.models.layers.decoder import Decoder, column_parallel
from lumora.models.layers.kv_cache import KVCache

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
        settings = settings.with_values(**aliased)
        settings.refuse("quantization_config", "per_layer_config", "add_cross_attention")
        settings.only("is_causal", True)
        self.activation = ACTIVATIONS[settings.only("activation_function", *TANH_GELUS, "gelu")]
        self.vocab_size = settings.size("vocab_size", 50257)
        self.hidden_size = settings.size("n_embd", 768)
        self.intermediate_size = settings.size("n_inner", 4 * self.hidden_size)
        self.num_hidden_layers = layers = settings.count("n_layer", 12)
        self.num_attention_heads = self.num_key_value_heads = heads = settings.size("n_head", 12)
        settings.expect(self.hidden_size % heads == 0, "n_head", "a divisor of n_embd")
        self.head_dim = self.hidden_size // heads
        self.max_position_embeddings = settings.size("n_positions", 1024)
        self.layer_norm_epsilon = settings.number("layer_norm_epsilon", 1e-5)
        self.tie_word_embeddings = settings.flag("tie_word_embeddings", default=True)
        self.windows = [None] * layers
        scale = self.head_dim**-0.5 if settings.flag("scale_attn_weights", default=True) else 1.0
        by_layer = settings.flag("scale_attn_by_inverse_layer_idx")
        self.attention_scales = [scale / (i + 1) if by_layer else scale for i in range(layers)]

    def may_quantize(self, name: str) -> bool:
        return name != _POSITIONS

    def read_fraction(self, name: str) -> float:
        return 0.0 if name == _POSITIONS else super().read_fraction(name)

    def body_shapes(self) -> Shapes:
        hidden, intermediate = self.hidden_size, self.intermediate_size
        yield _POSITIONS, (self.max_position_embeddings, hidden)
        for name in (f"h.{layer}" for layer in range(self.num_hidden_layers)):
            yield from layer_norm_shapes(f"{name}.ln_1", hidden)
            yield from linear_shapes(f"{name}.attn.c_attn", 3 * hidden, hidden)
            yield from linear_shapes(f"{name}.attn.c_proj", hidden, hidden)
            yield from layer_norm_shapes(f"{name}.ln_2", hidden)
            yield from linear_shapes(f"{name}.mlp.c_fc", intermediate, hidden)
            yield from linear_shapes(f"{name}.mlp.c_proj", hidden, intermediate)
        yield from layer_norm_shapes("ln_f", hidden)

    def checkpoint_name(self, weights: Weights, name: str) -> str:
        # OpenAI's own files have no prefix, and those that Transformers saves do.
        is_bare = name == HEAD or "ln_f.weight" in weights
        return name if is_bare else f"transformer.{name}"

    def read_tensor(self, weights: Weights, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name.startswith("h."):  # These matrices are stored as [inputs, outputs].
            return super().read_tensor(weights, name, shape[::-1]).T
        return super().read_tensor(weights, name, shape)


class GPT2(Decoder):
    config: GPT2Config

    def embed(self, tokens: lm.Tensor, cache: KVCache) -> lm.Tensor:
        positions = cache.at_positions(self.weight(_POSITIONS), tokens.shape[0])
        return super().embed(tokens, cache) + positions

    def attention(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        name, config = f"h.{layer}.attn", self.config
        shape = x.shape[0], 3, config.num_attention_heads, config.head_dim
        q, k, v = self.linear(x, f"{name}.c_attn").reshape(shape).transpose(1, 2, 0, 3)
        cache.write(layer, k, v)
        y = self.attend(q[:, None, rows], layer, cache, config.attention_scales[layer])
        return self.linear(y, f"{name}.c_proj")

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        y = self.config.activation(self.linear(x, f"{name}.c_fc"))
        return self.linear(column_parallel(y, "the MLP"), f"{name}.c_proj")

    def block(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        name, eps = f"h.{layer}", self.config.layer_norm_epsilon
        x = x[rows] + self.attention(self.layer_norm(x, f"{name}.ln_1", eps), layer, cache, rows)
        return x + self.mlp(self.layer_norm(x, f"{name}.ln_2", eps), f"{name}.mlp")

    def head(self, x: lm.Tensor) -> lm.Tensor:
        return self.linear(self.layer_norm(x, "ln_f", self.config.layer_norm_epsilon), "lm_head")
