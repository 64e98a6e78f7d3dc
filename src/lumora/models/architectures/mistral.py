"""Mistral: Llama with sliding-window attention."""

from lumora.models.architectures.llama import LlamaConfig
from lumora.models.checkpoints.settings import Settings


class MistralConfig(LlamaConfig):
    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(
            num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
        )
        settings.refuse("attention_bias", "mlp_bias")  # Transformers would drop their tensors.
        super().__init__(settings, lambda layer: settings.get("sliding_window") is not None)
