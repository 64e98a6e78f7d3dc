"""SmolVLM (Idefics3): a vision transformer turns each tile of an image into tokens for a Llama."""

from functools import cached_property

import lumora as lm
from lumora import nn
from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.activations import ACTIVATIONS, TANH_GELUS
from lumora.models.layers.config import Shapes, layer_norm_shapes, linear_shapes
from lumora.models.layers.decoder import PREFILL_CHUNK
from lumora.models.layers.kv_cache import KVCache

_VISION, _CONNECTOR = "model.vision_model", "model.connector.modality_projection.proj"


class VisionConfig:
    """Names and defaults are those of Transformers' `Idefics3VisionConfig`."""

    def __init__(self, settings: Settings) -> None:
        self.activation = ACTIVATIONS[settings.only("hidden_act", *TANH_GELUS)]
        settings.only("num_channels", 3)
        self.hidden_size = settings.size("hidden_size", 1152)
        self.intermediate_size = settings.size("intermediate_size", 3072)
        self.num_hidden_layers = settings.count("num_hidden_layers", 12)
        self.num_attention_heads = heads = settings.size("num_attention_heads", 16)
        self.image_size = settings.size("image_size", 224)
        self.patch_size = settings.size("patch_size", 32)
        self.layer_norm_eps = settings.number("layer_norm_eps", 1e-6)
        self.grid_size = self.image_size // self.patch_size  # Patches along a tile's side.
        divides = self.hidden_size % heads == 0
        settings.expect(divides, "num_attention_heads", "a divisor of hidden_size")
        settings.expect(self.grid_size > 0, "patch_size", "at most image_size")

    def shapes(self) -> Shapes:
        hidden, intermediate, patch = self.hidden_size, self.intermediate_size, self.patch_size
        yield "embeddings.patch_embedding.weight", (hidden, 3, patch, patch)
        yield "embeddings.patch_embedding.bias", (hidden,)
        yield "embeddings.position_embedding.weight", (self.grid_size**2, hidden)
        for name in (f"encoder.layers.{layer}" for layer in range(self.num_hidden_layers)):
            yield from layer_norm_shapes(f"{name}.layer_norm1", hidden)
            for part in ("q", "k", "v", "out"):
                yield from linear_shapes(f"{name}.self_attn.{part}_proj", hidden, hidden)
            yield from layer_norm_shapes(f"{name}.layer_norm2", hidden)
            yield from linear_shapes(f"{name}.mlp.fc1", intermediate, hidden)
            yield from linear_shapes(f"{name}.mlp.fc2", hidden, intermediate)
        yield from layer_norm_shapes("post_layernorm", hidden)


class SmolVLMConfig(LlamaConfig):
    takes_adapters = False

    def __init__(self, settings: Settings) -> None:
        settings.refuse("quantization_config")
        text = settings.section("text_config")
        text.only("model_type", "llama")
        is_tied = settings.flag("tie_word_embeddings")
        super().__init__(text.with_values(model_type="idefics3", tie_word_embeddings=is_tied))
        self.vision = VisionConfig(settings.section("vision_config"))
        self.scale_factor, side = settings.size("scale_factor", 2), self.vision.grid_size
        divides = side % self.scale_factor == 0
        settings.expect(divides, "scale_factor", f"a divisor of the {side} patches along a tile")
        self.tokens_per_tile = (side // self.scale_factor) ** 2
        self.image_token_id = settings.size("image_token_id", 128257)

    def may_quantize(self, name: str) -> bool:
        return not name.startswith((_VISION, _CONNECTOR))

    def read_fraction(self, name: str) -> float:
        return 0.0 if name.startswith((_VISION, _CONNECTOR)) else super().read_fraction(name)

    def body_shapes(self) -> Shapes:
        yield from super().body_shapes()
        for name, shape in self.vision.shapes():
            yield f"{_VISION}.{name}", shape
        merged = self.vision.hidden_size * self.scale_factor**2
        yield from linear_shapes(_CONNECTOR, self.hidden_size, merged, bias=False)

    def checkpoint_name(self, weights: Weights, name: str) -> str:
        if name.startswith((_VISION, _CONNECTOR)):
            return name
        return name.replace("model.", "model.text_model.", 1)


class SmolVLM(Llama):
    config: SmolVLMConfig
    max_chunk = PREFILL_CHUNK  # The rows of `image_embeddings`.

    def patch_embeddings(self, pixels: lm.Tensor) -> lm.Tensor:
        name, vision = f"{_VISION}.embeddings", self.config.vision
        side, patch = vision.grid_size, vision.patch_size
        grid = pixels[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)
        patches = grid.transpose(0, 2, 4, 1, 3).reshape(side * side, -1)
        matrix = self.weights[f"{name}.patch_embedding.weight"].reshape(vision.hidden_size, -1)
        x = self.product(patches, matrix) + self.weight(f"{name}.patch_embedding.bias")
        return x + self.weight(f"{name}.position_embedding.weight")

    def vision_block(self, x: lm.Tensor, name: str) -> lm.Tensor:
        vision = self.config.vision
        normed = self.layer_norm(x, f"{name}.layer_norm1", vision.layer_norm_eps)
        q, k, v = (self.linear(normed, f"{name}.self_attn.{part}_proj") for part in "qkv")
        y = nn.multi_head_attention(q, k, v, vision.num_attention_heads)
        x = x + self.linear(y, f"{name}.self_attn.out_proj")
        normed = self.layer_norm(x, f"{name}.layer_norm2", vision.layer_norm_eps)
        y = vision.activation(self.linear(normed, f"{name}.mlp.fc1"))
        return x + self.linear(y, f"{name}.mlp.fc2")

    def encode_tile(self, pixels: lm.Tensor) -> lm.Tensor:
        """From a normalised tile, `[height, width, 3]`, to `[tokens_per_tile, hidden]`."""
        vision, factor = self.config.vision, self.config.scale_factor
        x = self.patch_embeddings(pixels)
        for layer in range(vision.num_hidden_layers):
            x = self.vision_block(x, f"{_VISION}.encoder.layers.{layer}")
        x = self.layer_norm(x, f"{_VISION}.post_layernorm", vision.layer_norm_eps)
        # The pixel shuffle: each square of neighbouring patches becomes one wide token.
        side = vision.grid_size // factor
        squares = x.reshape(side, factor, side, factor, -1).transpose(0, 2, 1, 3, 4)
        return self.linear(squares.reshape(side * side, -1), _CONNECTOR)

    def embed(self, tokens: lm.Tensor, cache: KVCache) -> lm.Tensor:
        """A negative token takes its row of `image_embeddings` in place of a word's embedding."""
        words = super().embed(lm.maximum(tokens, 0), cache)
        return lm.where(tokens[:, None] < 0, self.image_embeddings.value[: tokens.shape[0]], words)

    @cached_property
    def image_embeddings(self) -> lm.State:
        """One row for each token of a step. `VisionEncoder` fills it before the step."""
        rows = min(PREFILL_CHUNK, self.context)
        return lm.State.zeros((rows, self.config.hidden_size), lm.float32)
