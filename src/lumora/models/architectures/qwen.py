"""Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalises heads instead."""

from collections.abc import Mapping
from typing import Any, ClassVar

import lumora as lm
from lumora.models.architectures.llama import Llama
from lumora.models.checkpoints.config import Config, Shapes
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.memory import KVCache


class _QwenConfig(Config):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    refused_flags: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    def _windows(self, settings: Settings) -> list[int | None]:
        # Most checkpoints state a window, and do not use it.
        is_used = settings.flag("use_sliding_window") and settings.get("sliding_window") is not None
        first = self._first_sliding(settings) if is_used else self.num_hidden_layers
        return self._sliding(settings, lambda layer: layer >= first)

    def _first_sliding(self, settings: Settings) -> int:
        return 0 if settings.get("max_window_layers") == 0 else settings.size("max_window_layers")


class Qwen2Config(_QwenConfig):
    def _read(self, settings: Settings) -> None:
        super()._read(settings)
        settings.only("use_mrope", False)
        self.attention_bias, self.output_bias = True, False


class Qwen3Config(_QwenConfig):
    defaults: ClassVar[Mapping[str, Any]] = {**_QwenConfig.defaults, "head_dim": 128}

    def _layer(self, layer: int) -> Shapes:
        yield from super()._layer(layer)
        for kind in "qk":
            yield f"self_attn.{kind}_norm.weight", (self.head_dim,)


class Qwen3(Llama):
    def rotate(self, x: lm.Tensor, kind: str, layer: int, memory: KVCache) -> lm.Tensor:
        return self.rope(self.rms_norm(x, f"model.layers.{layer}.self_attn.{kind}_norm"), memory)
