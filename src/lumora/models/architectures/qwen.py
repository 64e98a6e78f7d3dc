"""Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalises heads instead."""

from lumora.models.architectures.llama import LlamaConfig
from lumora.models.architectures.mixtral import ExpertsConfig
from lumora.models.checkpoints.settings import Settings

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


class _QwenConfig(LlamaConfig):
    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(**_DEFAULTS)
        settings.refuse("mlp_bias")
        has_window = _has_window(settings)
        first_sliding = settings.size("max_window_layers", 28, minimum=0) if has_window else 0
        super().__init__(settings, lambda layer: has_window and layer >= first_sliding)


class Qwen2Config(_QwenConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse("use_mrope")
        self.qkv_bias, self.output_bias = True, False


class Qwen3Config(_QwenConfig):
    qk_norm = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.with_defaults(head_dim=128))


class Qwen3MoeConfig(ExpertsConfig):
    """Qwen3's attention with Mixtral's experts, and perhaps some dense layers."""

    qk_norm = True

    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(
            **_DEFAULTS, num_key_value_heads=4, num_experts=128, num_experts_per_tok=8
        )
        super().__init__(settings, _has_window(settings))
        self.moe_intermediate_size = settings.size("moe_intermediate_size", 768)
        self.norm_topk_prob = settings.flag("norm_topk_prob")
        self.sparse_layers = sparse_layers(settings, self.num_hidden_layers)


def sparse_layers(settings: Settings, layers: int) -> list[int]:
    """The layers that have experts."""
    step, dense = settings.size("decoder_sparse_step", 1), settings.get("mlp_only_layers", [])
    is_valid = isinstance(dense, list) and all(type(layer) is int for layer in dense)
    settings.expect(is_valid, "mlp_only_layers", "a list of layer numbers")
    return [layer for layer in range(step - 1, layers, step) if layer not in dense]


def _has_window(settings: Settings) -> bool:
    """Most checkpoints state a window, and do not use it."""
    return settings.flag("use_sliding_window") and settings.get("sliding_window") is not None
