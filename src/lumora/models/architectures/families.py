"""The table of every model that the library runs, by the `model_type` in its config.json."""

from typing import Any

from lumora.errors import LumoraError
from lumora.models.architectures.encoders import ENCODERS, TEXT_CLASSIFIERS
from lumora.models.architectures.family import Family
from lumora.models.architectures.gemma3 import Gemma3, Gemma3Config, Gemma3MultimodalConfig
from lumora.models.architectures.gpt2 import GPT2, GPT2Config
from lumora.models.architectures.hybrids import HYBRIDS
from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.architectures.mistral import MistralConfig
from lumora.models.architectures.mixtral import Mixtral, MixtralConfig
from lumora.models.architectures.qwen import Qwen2Config, Qwen3Config, Qwen3MoeConfig
from lumora.models.architectures.resnet import ResNet, ResNetConfig
from lumora.models.architectures.smolvlm import SmolVLM, SmolVLMConfig
from lumora.models.architectures.unet import UNet, UNetConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.kinds import CLASSIFIER, DIFFUSION, LANGUAGE, TEXT_CLASSIFIER, ModelKind
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import Decoder
from lumora.models.source import Source

FAMILIES = {
    "llama": Family(LANGUAGE, LlamaConfig, Llama, ["LlamaForCausalLM"]),
    "mistral": Family(LANGUAGE, MistralConfig, Llama, ["MistralForCausalLM"]),
    "mixtral": Family(LANGUAGE, MixtralConfig, Mixtral, ["MixtralForCausalLM"]),
    "qwen2": Family(LANGUAGE, Qwen2Config, Llama, ["Qwen2ForCausalLM"]),
    "qwen3": Family(LANGUAGE, Qwen3Config, Llama, ["Qwen3ForCausalLM"]),
    "qwen3_moe": Family(LANGUAGE, Qwen3MoeConfig, Mixtral, ["Qwen3MoeForCausalLM"]),
    "gemma3": Family(LANGUAGE, Gemma3MultimodalConfig, Gemma3, ["Gemma3ForConditionalGeneration"]),
    "gemma3_text": Family(LANGUAGE, Gemma3Config, Gemma3, ["Gemma3ForCausalLM"]),
    "gpt2": Family(LANGUAGE, GPT2Config, GPT2, ["GPT2LMHeadModel"]),
    "idefics3": Family(LANGUAGE, SmolVLMConfig, SmolVLM, ["Idefics3ForConditionalGeneration"]),
    **HYBRIDS,
    **ENCODERS,
    "resnet": Family(CLASSIFIER, ResNetConfig, ResNet, ["ResNetForImageClassification"]),
    # Diffusers has no `model_type`, so its models are listed by their `_class_name`.
    "UNet2DModel": Family(DIFFUSION, UNetConfig, UNet, []),
}


def of(source: Source, kind: ModelKind) -> Family:
    return find(source.config, kind)


def find(settings: Settings, kind: ModelKind) -> Family:
    """The row for a config.json. It must be of this kind, and name an implemented class."""
    model_type, classes = _model_type(settings), settings.get("architectures", [])
    settings.expect(isinstance(model_type, str), "model_type", 'a name such as "llama"')
    settings.expect(isinstance(classes, list), "architectures", "a list of names")
    of_kind = {
        name: family
        for name, family in (*FAMILIES.items(), *TEXT_CLASSIFIERS.items())
        if family.kind is kind
    }
    family = of_kind.get(model_type)
    # Case is ignored because the first Llama checkpoints spell it LLaMAForCausalLM.
    if family and {str(x).lower() for x in classes} <= {x.lower() for x in family.classes}:
        return family
    described = f"{model_type} ({', '.join(map(str, classes))})" if classes else model_type
    known = f"a {' or '.join(family.classes)}" if family else f"one of {', '.join(of_kind)}"
    raise LumoraError(
        f"{settings.path}: the architecture {described} is not implemented as {kind.noun}: choose "
        f'{known}, or load this model in PyTorch and use torch.compile(model, backend="lumora")'
    )


def kind_of(settings: Settings, default: ModelKind = LANGUAGE) -> ModelKind:
    """What a checkpoint's config describes, or `default` if its type is not in the table."""
    if "_class_name" in settings.values:  # A model of Diffusers, or the index of a pipeline.
        return DIFFUSION
    if any(str(x).endswith("ForSequenceClassification") for x in settings.get("architectures", [])):
        return TEXT_CLASSIFIER
    family = FAMILIES.get(str(_model_type(settings)))
    return family.kind if family else default


def configure(settings: Settings) -> DecoderConfig:
    """The config of a language model."""
    return find(settings, LANGUAGE).config(settings)


def network(config: DecoderConfig, *args: Any, **options: Any) -> Decoder:
    """The network of a language model. The arguments are those of `Decoder`."""
    return FAMILIES[config.model_type].network(config, *args, **options)


def require_images(config: DecoderConfig, model: str) -> None:
    if not isinstance(config, SmolVLMConfig):
        raise LumoraError(
            f"{model} takes only text here, as its type is {config.model_type}: leave the images "
            "out, or choose an idefics3 model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )


def _model_type(settings: Settings) -> Any:
    # timm calls it `architecture`. It is read only so that an error can name it.
    return settings.get("model_type", settings.get("_class_name", settings.get("architecture")))
