"""What PEFT's adapter_config.json says: which matrices are adapted, at what rank and scale."""

import math
import re
from collections.abc import Iterable
from typing import Any

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings

# Settings that are read below, or that have no effect on what a trained adapter computes.
_UNDERSTOOD = {
    *("peft_type", "task_type", "bias", "init_lora_weights", "base_model_name_or_path"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}


class AdapterConfig:
    """Names and defaults are those of PEFT's `LoraConfig`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings = Settings(settings.path, settings.values, "an adapter")
        settings.only("peft_type", "LORA")
        settings.only("task_type", "CAUSAL_LM")
        settings.only("bias", "none")
        # Other initialisations, such as PiSSA, change the model's own weights.
        settings.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for name, value in settings.values.items():
            if value and name not in _UNDERSTOOD:
                raise LumoraError(
                    f"{settings.path}: {name} is not implemented: choose a plain LoRA adapter, "
                    "or merge this one into its model with PEFT's merge_and_unload"
                )
        self.base = str(settings.get("base_model_name_or_path", ""))

    def chosen(self, modules: Iterable[str]) -> list[str]:
        """Those of `modules` that the adapter changes."""
        layers = self._settings.get("layers_to_transform", [])
        layers = layers if isinstance(layers, list) else [layers]
        is_valid = all(type(layer) is int for layer in layers)
        self._settings.expect(is_valid, "layers_to_transform", "a list of layer numbers")
        targets = self._settings.get("target_modules")
        named_in_full = targets if isinstance(targets, list) else []
        return [
            module
            for module in modules
            if self._selects("target_modules", module, ["q_proj", "v_proj"])
            and not self._selects("exclude_modules", module, [])
            and (not layers or module in named_in_full or int(module.split(".")[2]) in layers)
        ]

    def rank(self, module: str) -> int:
        settings, name = self._override("rank_pattern", module, "r")
        return settings.size(name, 8)

    def scale(self, module: str) -> float:
        settings, name = self._override("alpha_pattern", module, "lora_alpha")
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._settings.flag("use_rslora") else rank
        return settings.number(name, 8) / divisor

    def _selects(self, setting: str, module: str, default: list[str]) -> bool:
        """Whether a setting selects `module`: as a regular expression, or as a list of suffixes."""
        value: Any = self._settings.get(setting, default)
        if isinstance(value, str):
            return value == "all-linear" or self._matches(setting, value, module)
        self._settings.expect(isinstance(value, list), setting, "a list of names, or a pattern")
        return any(f".{module}".endswith(f".{end}") for end in value)

    def _override(self, setting: str, module: str, fallback: str) -> tuple[Settings, str]:
        """The section and key of a module's value: its first matching pattern, or `fallback`."""
        patterns = self._settings.section(setting)
        for pattern in patterns.values:
            if self._matches(setting, rf"(?:.*\.)?(?:{pattern})", module):
                return patterns, pattern
        return self._settings, fallback

    def _matches(self, setting: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise LumoraError(
                f"{self._settings.path}: {setting} holds a bad regular expression ({error.msg}): "
                "correct it"
            ) from error
