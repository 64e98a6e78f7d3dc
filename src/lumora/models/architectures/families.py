"""The library's architectures, by the `model_type` in config.json. Any other is imported."""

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
from lumora.models.kinds import (
    CLASSIFIER,
    DIFFUSION,
    ENCODER,
    LANGUAGE,
    SPEECH,
    TEXT_CLASSIFIER,
    ModelKind,
)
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


# The kind of a Transformers class, by the suffix of its name. The first match counts.
_KINDS_BY_SUFFIX = {
    "ForSequenceClassification": TEXT_CLASSIFIER,
    "ForImageClassification": CLASSIFIER,
    "ForImageClassificationWithTeacher": CLASSIFIER,
    "WhisperForConditionalGeneration": SPEECH,
    "ForConditionalGeneration": LANGUAGE,
    "ForCausalLM": LANGUAGE,
    "Decoder": LANGUAGE,
    "LMHeadModel": LANGUAGE,
    "ForMaskedLM": ENCODER,
    "ForPreTraining": ENCODER,
    "Model": ENCODER,
}


def check_importable(source: Source, kind: ModelKind) -> None:
    """Raises if the checkpoint's class has a head for another task."""
    is_pooled = kind is ENCODER and _has_pooling(source)
    if not (is_pooled or all(_kind_of_class(name) is kind for name in _classes(source.config))):
        raise _not_implemented(source.config, kind)


def find(settings: Settings, kind: ModelKind) -> Family:
    """As `builtin_family`, but raises if there is none."""
    if (family := builtin_family(settings, kind)) is None:
        raise _not_implemented(settings, kind)
    return family


def kind_of(source: Source, wanted: ModelKind | None = None) -> ModelKind:
    """The checkpoint's kind. If its config does not say, `wanted`, or else a language model."""
    settings = source.config
    if "_class_name" in settings.values:  # A model of Diffusers, or the index of a pipeline.
        return DIFFUSION
    family, classes = FAMILIES.get(str(_model_type(settings))), _classes(settings)
    kind = _kind_of_class(classes[0]) if classes else None
    kind = kind or (family.kind if family else wanted or LANGUAGE)
    # A language model may have been trained further to embed text.
    is_embedder = kind is LANGUAGE and wanted is not LANGUAGE and _has_pooling(source)
    return ENCODER if is_embedder else kind


def network(config: DecoderConfig, *args: Any, **options: Any) -> Decoder:
    """The network of a language model. The arguments are those of `Decoder`."""
    imported = getattr(config, "network", None)
    return (imported or FAMILIES[config.model_type].network)(config, *args, **options)


def require_images(config: DecoderConfig, model: str) -> None:
    if not isinstance(config, SmolVLMConfig):
        raise LumoraError(
            f"{model} takes only text here, as its type is {config.model_type}: leave the images "
            "out, or choose an idefics3 model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )


def builtin_family(settings: Settings, kind: ModelKind) -> Family | None:
    """The library's architecture for a config.json, if its kind and its classes match."""
    model_type, classes = _model_type(settings), {x.lower() for x in _classes(settings)}
    settings.expect(isinstance(model_type, str), "model_type", 'a name such as "llama"')
    family = (TEXT_CLASSIFIERS if kind is TEXT_CLASSIFIER else FAMILIES).get(model_type)
    # Case is ignored because the first Llama checkpoints spell it LLaMAForCausalLM.
    fits = family and family.kind is kind and classes <= {x.lower() for x in family.classes}
    return family if fits else None


def _not_implemented(settings: Settings, kind: ModelKind) -> LumoraError:
    return LumoraError(
        f"{settings.path}: the architecture {architecture_name(settings)} is not implemented as "
        f'{kind.noun}: load this model in PyTorch, and use torch.compile(model, backend="lumora")'
    )


def architecture_name(settings: Settings) -> str:
    model_type, classes = _model_type(settings), _classes(settings)
    return f"{model_type} ({', '.join(classes)})" if classes else str(model_type)


def _classes(settings: Settings) -> list[str]:
    classes = settings.get("architectures", [])
    settings.expect(isinstance(classes, list), "architectures", "a list of names")
    return [*map(str, classes)]


def _kind_of_class(name: str) -> ModelKind | None:
    return next((kind for end, kind in _KINDS_BY_SUFFIX.items() if name.endswith(end)), None)


def _has_pooling(source: Source) -> bool:
    """Whether sentence-transformers saved it. A GGUF file's folder says nothing about the file."""
    return (
        source.config.path.with_name("modules.json").exists()
        and source.config.path.name == "config.json"
    )


def _model_type(settings: Settings) -> Any:
    # timm calls it `architecture`. It is read only so that an error can name it.
    return settings.get("model_type", settings.get("_class_name", settings.get("architecture")))
