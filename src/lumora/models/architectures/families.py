"""Which network runs a language model's checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.models.architectures.experts import Mixtral, MixtralConfig, Qwen3Moe, Qwen3MoeConfig
from lumora.models.architectures.gemma3 import Gemma3, Gemma3Config, Gemma3TextPart
from lumora.models.architectures.gpt2 import GPT2, GPT2Config
from lumora.models.architectures.llama import Llama
from lumora.models.architectures.mistral import MistralConfig
from lumora.models.architectures.qwen import Qwen2Config, Qwen3, Qwen3Config
from lumora.models.architectures.smolvlm import SmolVLM, SmolVLMConfig
from lumora.models.checkpoints.config import Config, DecoderConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.decoder import Decoder


class _Family(NamedTuple):
    architecture: str  # The class of Transformers that generates text.
    config: Callable[[Settings], DecoderConfig]
    network: type[Decoder]


_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", Config, Llama),
    "mistral": _Family("MistralForCausalLM", MistralConfig, Llama),
    "mixtral": _Family("MixtralForCausalLM", MixtralConfig, Mixtral),
    "qwen2": _Family("Qwen2ForCausalLM", Qwen2Config, Llama),
    "qwen3": _Family("Qwen3ForCausalLM", Qwen3Config, Qwen3),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", Qwen3MoeConfig, Qwen3Moe),
    "gemma3": _Family("Gemma3ForConditionalGeneration", Gemma3TextPart, Gemma3),
    "gemma3_text": _Family("Gemma3ForCausalLM", Gemma3Config, Gemma3),
    "gpt2": _Family("GPT2LMHeadModel", GPT2Config, GPT2),
    "idefics3": _Family("Idefics3ForConditionalGeneration", SmolVLMConfig, SmolVLM),
}


def configure(settings: Settings) -> DecoderConfig:
    """What a config.json says, if its architecture is implemented."""
    kind, classes = settings.get("model_type"), settings.get("architectures", [])
    settings.expect(isinstance(kind, str), "model_type", 'a name such as "llama"')
    settings.expect(isinstance(classes, list), "architectures", "a list of names")
    family = _FAMILIES.get(kind)
    # The first Llama checkpoints spell it LLaMAForCausalLM.
    if not family or any(str(name).lower() != family.architecture.lower() for name in classes):
        described = f"{kind} ({', '.join(map(str, classes))})" if classes else kind
        known = f"one of {', '.join(_FAMILIES)}" if not family else f"a {family.architecture}"
        raise LumoraError(
            f"{settings.path}: the architecture {described} is not implemented for generating "
            f"text: choose {known}, or load this model in PyTorch and use "
            'torch.compile(model, backend="lumora")'
        )
    return family.config(settings)


def network(config: DecoderConfig, *args: Any, **options: Any) -> Decoder:
    return _FAMILIES[config.model_type].network(config, *args, **options)


def require_images(config: DecoderConfig, model: str) -> None:
    if not isinstance(config, SmolVLMConfig):
        raise LumoraError(
            f"{model} takes only text here, as its type is {config.model_type}: leave the images "
            "out, or choose an idefics3 model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )
