"""SmolVLM (Idefics3): a vision transformer turns each tile of an image into tokens for a Llama."""

from functools import cached_property

import lumora as lm
from lumora.models.architectures.llama import Llama
from lumora.models.checkpoints.config import Config, Shapes, layer_norm, linear
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.activations import gelu
from lumora.models.layers.decoder import CHUNK
from lumora.models.layers.memory import KVCache

_VISION, _CONNECTOR = "model.vision_model", "model.connector.modality_projection.proj"


class VisionConfig:
    """Names and defaults are those of Transformers' `Idefics3VisionConfig`."""

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_act", "gelu_pytorch_tanh", "gelu_new")
        settings.only("num_channels", 3)
        self.hidden_size = settings.size("hidden_size", 1152)
        self.intermediate_size = settings.size("intermediate_size", 3072)
        self.num_hidden_layers = settings.count("num_hidden_layers", 12)
        self.num_attention_heads = heads = settings.size("num_attention_heads", 16)
        self.image_size = settings.size("image_size", 224)
        self.patch_size = settings.size("patch_size", 32)
        self.layer_norm_eps = settings.number("layer_norm_eps", 1e-6)
        self.side = self.image_size // self.patch_size  # In patches.
        is_even = self.hidden_size % heads == 0
        settings.expect(is_even, "num_attention_heads", "a divisor of hidden_size")
        settings.expect(self.side > 0, "patch_size", "at most image_size")

    def tensors(self) -> Shapes:
        hidden, inner, patch = self.hidden_size, self.intermediate_size, self.patch_size
        yield "embeddings.patch_embedding.weight", (hidden, 3, patch, patch)
        yield "embeddings.patch_embedding.bias", (hidden,)
        yield "embeddings.position_embedding.weight", (self.side**2, hidden)
        for name in (f"encoder.layers.{layer}" for layer in range(self.num_hidden_layers)):
            yield from layer_norm(f"{name}.layer_norm1", hidden)
            for part in ("q", "k", "v", "out"):
                yield from linear(f"{name}.self_attn.{part}_proj", hidden, hidden)
            yield from layer_norm(f"{name}.layer_norm2", hidden)
            yield from linear(f"{name}.mlp.fc1", inner, hidden)
            yield from linear(f"{name}.mlp.fc2", hidden, inner)
        yield from layer_norm("post_layernorm", hidden)


class SmolVLMConfig(Config):
    takes_adapters = False

    def __init__(self, settings: Settings) -> None:
        settings.only("quantization_config", None)
        text = settings.section("text_config")
        text.only("model_type", "llama")
        outer = {
            "model_type": "idefics3",
            "tie_word_embeddings": settings.flag("tie_word_embeddings"),
        }
        super().__init__(Settings(settings.path, text.values | outer))
        self.vision = VisionConfig(settings.section("vision_config"))
        self.scale_factor, side = settings.size("scale_factor", 2), self.vision.side
        is_even = side % self.scale_factor == 0
        settings.expect(is_even, "scale_factor", f"a divisor of the {side} patches along a tile")
        self.tokens_per_tile = (side // self.scale_factor) ** 2
        self.image_token_id = settings.size("image_token_id", 128257)

    def may_quantize(self, name: str) -> bool:
        return not name.startswith((_VISION, _CONNECTOR))

    def share(self, name: str) -> float:
        return 0.0 if name.startswith((_VISION, _CONNECTOR)) else super().share(name)

    def _body(self) -> Shapes:
        yield from super()._body()
        for name, shape in self.vision.tensors():
            yield f"{_VISION}.{name}", shape
        merged = self.vision.hidden_size * self.scale_factor**2
        yield from linear(_CONNECTOR, self.hidden_size, merged, bias=False)

    def _stored_name(self, weights: Weights, name: str) -> str:
        if name.startswith((_VISION, _CONNECTOR)):
            return name
        return name.replace("model.", "model.text_model.", 1)


class SmolVLM(Llama):
    config: SmolVLMConfig

    @cached_property
    def seen(self) -> lm.State:
        """Row `i` stands in for the embedding of a step's token `i`, if that is negative."""
        return lm.State.zeros((min(CHUNK, self.context), self.config.hidden_size), lm.float32)

    def embed(self, tokens: lm.Tensor, memory: KVCache) -> lm.Tensor:
        words = super().embed(lm.maximum(tokens, 0), memory)
        return lm.where(tokens[:, None] < 0, self.seen.value[: tokens.shape[0]], words)

    def look(self, pixels: lm.Tensor) -> lm.Tensor:
        """From a normalised tile, `[height, width, 3]`, to `[tokens_per_tile, hidden]`."""
        vision, factor = self.config.vision, self.config.scale_factor
        x = self.patches(pixels)
        for layer in range(vision.num_hidden_layers):
            x = self.encoder_block(x, f"{_VISION}.encoder.layers.{layer}")
        x = self.layer_norm(x, f"{_VISION}.post_layernorm", vision.layer_norm_eps)
        # The pixel shuffle: each square of neighbouring patches becomes one wide token.
        side = vision.side // factor
        squares = x.reshape(side, factor, side, factor, -1).transpose(0, 2, 1, 3, 4)
        return self.linear(squares.reshape(side * side, -1), _CONNECTOR)

    def patches(self, pixels: lm.Tensor) -> lm.Tensor:
        name, vision = f"{_VISION}.embeddings", self.config.vision
        side, patch = vision.side, vision.patch_size
        grid = pixels[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)
        rows = grid.transpose(0, 2, 4, 1, 3).reshape(side * side, -1)
        matrix = self.weights[f"{name}.patch_embedding.weight"].reshape(vision.hidden_size, -1)
        x = self.product(rows, matrix) + self.weight(f"{name}.patch_embedding.bias")
        return x + self.weight(f"{name}.position_embedding.weight")

    def encoder_block(self, x: lm.Tensor, name: str) -> lm.Tensor:
        vision = self.config.vision
        normed = self.layer_norm(x, f"{name}.layer_norm1", vision.layer_norm_eps)
        d = vision.hidden_size // vision.num_attention_heads
        shape = x.shape[0], vision.num_attention_heads, d
        q, k, v = (
            self.linear(normed, f"{name}.self_attn.{p}_proj").reshape(shape).transpose(1, 0, 2)
            for p in "qkv"
        )
        mixed = lm.softmax(q @ k.mT * d**-0.5, axis=-1) @ v
        x = x + self.linear(mixed.transpose(1, 0, 2).reshape(x.shape), f"{name}.self_attn.out_proj")
        normed = self.layer_norm(x, f"{name}.layer_norm2", vision.layer_norm_eps)
        inner = gelu(self.linear(normed, f"{name}.mlp.fc1"), approximate=True)
        return x + self.linear(inner, f"{name}.mlp.fc2")
