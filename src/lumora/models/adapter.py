"""LoRA adapters as PEFT stores them: a folder with a config and a safetensors file."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lumora.errors import LumoraError
from lumora.formats import write_safetensors
from lumora.models.checkpoints.settings import Settings, damaged
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import LowRank
from lumora.models.source import ADAPTER_CONFIG
from lumora.storage import atomic_write

CONFIG, WEIGHTS, PICKLED = ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"
_FACTOR = re.compile(r"base_model\.model\.model\.layers\.\d+\.\w+\.\w+\.lora_[AB]\.weight")
# Settings that are read below, or that have no effect on what a trained adapter computes.
_SUPPORTED_SETTINGS = {
    *("peft_type", "task_type", "bias", "init_lora_weights", "base_model_name_or_path"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}


def factor_names(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def read_adapter(
    path: str | os.PathLike[str], config: DecoderConfig, model: str
) -> dict[str, LowRank]:
    """What the adapter adds to each module of `model` that it changes."""
    projections = config.projections()
    folder = _checked_folder(Path(os.path.expanduser(path)))
    settings = _AdapterConfig(Settings.read(folder / CONFIG))
    weights = Weights(str(folder), {folder / WEIGHTS: None})
    modules = settings.targets_among(projections)
    shapes: dict[str, tuple[int, ...]] = {}
    for module in modules:
        (outputs, inputs), rank = projections[module], settings.rank(module)
        shapes |= zip(factor_names(module), [(rank, inputs), (outputs, rank)], strict=True)
    _check_tensors(folder, weights.shapes(), shapes, model, settings.base)
    is_in_model_folder = folder == Path(os.path.expanduser(model))
    if (
        settings.base
        and not is_in_model_folder
        and _short_name(settings.base) != _short_name(model)
    ):
        warnings.warn(f"{folder} was trained on {settings.base}, not on {model}", stacklevel=4)

    def factor(name: str) -> Any:
        values = np.array(weights.view(name, shapes[name]), np.float32)
        if not np.isfinite(values).all():
            raise damaged(folder / WEIGHTS, f"{name} is not finite")
        return values

    factors = {module: map(factor, factor_names(module)) for module in modules}
    return {module: LowRank(a, b, settings.scale(module)) for module, (a, b) in factors.items()}


def write_adapter(
    folder: Path, factors: Mapping[str, Any], base: str, rank: int, alpha: float, targets: list[str]
) -> None:
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": targets,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    # The config is written last, so a folder that has one is complete.
    write_safetensors(folder / WEIGHTS, factors, {"format": "pt"})
    with atomic_write(folder / CONFIG) as new:
        new.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _checked_folder(folder: Path) -> Path:
    if not (folder / CONFIG).is_file():
        raise LumoraError(
            f"there is no adapter in {folder}: give the folder that holds {CONFIG} and {WEIGHTS}"
        )
    if not (folder / WEIGHTS).exists() and (folder / PICKLED).exists():
        raise LumoraError(
            f"{folder / PICKLED} is pickled, and reading it could run any code: "
            "save the adapter again with PEFT's safe_serialization=True"
        )
    return folder


def _check_tensors(
    folder: Path, found: Mapping[str, Any], wanted: Mapping[str, Any], model: str, base: str
) -> None:
    for name in found:
        if not _FACTOR.fullmatch(name):
            raise LumoraError(
                f"{folder / WEIGHTS} holds {name}, which is not implemented: choose an adapter "
                "that changes only the matrices of attention and of the MLP"
            )
    if not found:
        raise damaged(folder / WEIGHTS, "it holds no tensors")
    for name in sorted({*found, *wanted}):
        if found.get(name) != wanted.get(name):
            raise LumoraError(
                f"{folder} is an adapter for another model than {model}, or has another "
                f"adapter's config ({name} is {found.get(name, 'absent')}, and should be "
                f"{wanted.get(name, 'absent')}): use it with {base or 'the model it was made for'}"
            )


def _short_name(model: str) -> str:
    """The same for a Hub name, its folder in the Hub's cache, and a copy under that name."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    name = path.parents[1].name.split("--")[-1] if path.parent.name == "snapshots" else path.name
    return name.casefold()


class _AdapterConfig:
    """Which matrices are adapted, at what rank and scale. The names are those of `LoraConfig`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings = Settings(settings.path, settings.values, "an adapter")
        settings.only("peft_type", "LORA")
        settings.only("task_type", "CAUSAL_LM")
        settings.only("bias", "none")
        # Other initialisations, such as PiSSA, change the model's own weights.
        settings.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for name, value in settings.values.items():
            if value and name not in _SUPPORTED_SETTINGS:
                raise LumoraError(
                    f"{settings.path}: {name} is not implemented: choose a plain LoRA adapter, "
                    "or merge this one into its model with PEFT's merge_and_unload"
                )
        self.base = str(settings.get("base_model_name_or_path", ""))

    def targets_among(self, modules: Iterable[str]) -> list[str]:
        """The `modules` that the adapter targets."""
        layers = self._settings.integers("layers_to_transform", "a list of layer numbers")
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
