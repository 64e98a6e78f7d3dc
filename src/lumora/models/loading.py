"""From a model's name or path to its files, the kind of model they hold, and the loaded model."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

import lumora as lm
from lumora import formats
from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.checks import non_negative, one_of
from lumora.models.classifier import Classifier
from lumora.models.context import check_context, choose_context
from lumora.models.diffusion import Diffusion
from lumora.models.encoder import Encoder
from lumora.models.gguf.files import locate
from lumora.models.kinds import (
    CLASSIFIER,
    DIFFUSION,
    ENCODER,
    LANGUAGE,
    TEXT_CLASSIFIER,
    ModelKind,
    wrong_kind,
)
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import LowRank
from lumora.models.model import Model
from lumora.models.quantization.cache import BITS, quantize_weights
from lumora.models.source import Source
from lumora.models.text_classifier import TextClassifier

_ACTIVATIONS = "float32", "bfloat16"
_CLASSES = {
    ENCODER: Encoder,
    CLASSIFIER: Classifier,
    DIFFUSION: Diffusion,
    TEXT_CLASSIFIER: TextClassifier,
}
ModelName: TypeAlias = "str | os.PathLike[str] | formats.Archive | Source"
_LUMORA_MARK = b'"format":"lumora"'  # It is within the first 64 bytes of every `.lumora` file.


def load(
    name_or_path: ModelName,
    *,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    context: int | None = None,
    kv_cache: str | None = None,
    activations: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    cache_tokens: int | None = None,
) -> Model | Encoder | Classifier | TextClassifier | Diffusion:
    """Load and compile a model of whatever kind its checkpoint describes.

    `device`, `threads` and `search` apply to every kind. The other options are those of
    `load_language_model`, and are refused for the rest.
    """
    _check_precision(quantize, kv_cache, activations)  # Before anything is downloaded.
    source = _open_source(name_or_path)
    kind = kind_of(source)
    machine: dict[str, Any] = {"device": device, "threads": threads, "search": search}
    language: dict[str, Any] = {"quantize": quantize, "context": context, "kv_cache": kv_cache}
    language |= {"activations": activations, "adapter": adapter, "cache_tokens": cache_tokens}
    if kind is LANGUAGE:
        return load_language_model(source, **machine, **language)
    if activations == "float32":  # That is what every kind uses.
        del language["activations"]
    if given := [name for name, value in language.items() if value is not None]:
        raise LumoraError(
            f"{source.name} is {kind.noun}, and only language models take {' or '.join(given)}: "
            "leave that out"
        )
    return _CLASSES[kind](_open_as(kind, source), **machine)


def load_language_model(
    name_or_path: ModelName,
    *,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    context: int | None = None,
    kv_cache: str | None = None,
    activations: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    cache_tokens: int | None = None,
) -> Model:
    """Load and compile a model from a folder, a GGUF or `.lumora` file, or by its name on the Hub.

    A GGUF file on the Hugging Face Hub is named by its type, as in `owner/model-GGUF:Q4_K_M`.

    `search` is the time for measuring kernels, in seconds. `context` is the most positions that
    the model attends to: by default the checkpoint's own limit, up to 8,192. `cache_tokens` is
    the positions that the cache holds for all sequences together: at least one context.

    Three options trade exactness for speed: `quantize="q8"` or `"q4"` narrows the weights,
    `kv_cache="float16"` halves the cache, as is the default with quantised weights, and
    `activations="bfloat16"` rounds the input of each product with bfloat16 weights. A float16
    cache becomes float32 if a key or value overflows it. On a device with tensor cores, a prompt's
    activations are rounded to the type of 16-bit weights, unless `activations="float32"`.

    `adapter` is a folder with a LoRA adapter, as `finetune` and PEFT write them. It takes the
    place of an adapter that lies in the model's own folder, which is otherwise applied.

    A `.lumora` file has the options that it was exported with as its defaults.
    """
    _check_precision(quantize, kv_cache, activations)
    if search is not None:
        search = non_negative("search", search) / 2  # Half for prefill, and half for decode.
    source = _open_as(LANGUAGE, name_or_path)
    config = families.configure(source.config)
    if not quantize:
        activations = activations or source.defaults.only("activations", None, *_ACTIVATIONS)
        kv_cache = kv_cache or source.defaults.only("kv_cache", None, "float32", "float16")
    if quantize or source.is_quantized:
        activations = activations or "float32"
    kv_cache = kv_cache or ("float16" if quantize or source.is_quantized else "float32")
    if source.is_quantized and (quantize or activations != "float32"):
        option = "quantize" if quantize else "activations"
        raise LumoraError(f"{source.name} is quantised already: leave {option} out")
    check_context(source, config, context, cache_tokens)
    low_rank = _choose_adapter(source, config, adapter)

    weights = source.tensors(config)
    source.check_signature({"ids": ("length",), "logits": ("length", config.vocab_size)})
    if activations == "bfloat16":
        _require_bfloat16(source.name, weights)
    if quantize:
        chosen = {name: x for name, x in weights.items() if config.may_quantize(name)}
        weights = weights | quantize_weights(chosen, quantize)
    weight_bytes = sum(x.nbytes for x in weights.values())
    context, cache_tokens = choose_context(
        source,
        config,
        context,
        cache_tokens,
        kv_cache=kv_cache,
        weight_bytes=weight_bytes,
        device=device,
    )
    network = families.network(config, weights, context, kv_cache, activations, low_rank)
    return Model(network, source, cache_tokens, device=device, threads=threads, search=search)


def load_encoder(
    name_or_path: ModelName,
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    max_length: int | None = None,
) -> Encoder:
    """Load and compile a BERT encoder. With `max_length`, texts are cut to that many tokens."""
    source = _open_as(ENCODER, name_or_path)
    return Encoder(source, max_length, device=device, threads=threads, search=search)


def load_classifier(
    name_or_path: ModelName,
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> Classifier:
    """Load and compile a ResNet."""
    source = _open_as(CLASSIFIER, name_or_path)
    return Classifier(source, device=device, threads=threads, search=search)


def load_text_classifier(
    name_or_path: ModelName,
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    max_length: int | None = None,
) -> TextClassifier:
    """Load and compile a text classifier or a reranker. With `max_length`, texts are cut."""
    source = _open_as(TEXT_CLASSIFIER, name_or_path)
    return TextClassifier(source, max_length, device=device, threads=threads, search=search)


def load_diffusion(
    name_or_path: ModelName,
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> Diffusion:
    """Load and compile an unconditional `UNet2DModel`, with its noise schedule."""
    source = _open_as(DIFFUSION, name_or_path)
    return Diffusion(source, device=device, threads=threads, search=search)


def _check_precision(quantize: str | None, kv_cache: str | None, activations: str | None) -> None:
    one_of("quantize", quantize, (None, *BITS))
    one_of("kv_cache", kv_cache, (None, "float32", "float16"))
    one_of("activations", activations, (None, *_ACTIVATIONS))
    if quantize and activations == "bfloat16":
        raise LumoraError(
            f"{activations} activations are for unquantised weights: drop quantize or activations"
        )


def _choose_adapter(
    source: Source, config: DecoderConfig, folder: str | os.PathLike[str] | None
) -> dict[str, LowRank]:
    """The adapter in `folder`, or else one in the model's own folder or `.lumora` file."""
    packed = source.adapter(config)
    if folder is None and not source.has_adapter_files:
        return packed
    if packed:
        raise LumoraError(f"{source.name} has an adapter already: leave adapter out")
    from lumora.models.adapter import read_adapter

    return read_adapter(source.folder if folder is None else folder, config, source.name)


def _require_bfloat16(model: str, weights: Mapping[str, NDArray[Any]]) -> None:
    for name, x in weights.items():
        if x.ndim == 2 and x.dtype != lm.bfloat16:
            raise LumoraError(
                f"bfloat16 activations need bfloat16 weights, but {model} stores {name} "
                f"as {x.dtype}: leave activations out"
            )


def kind_of(name_or_path: ModelName) -> ModelKind:
    """Which kind of model `load` would return."""
    return families.kind_of(_open_source(name_or_path).config)


def check_language_model(name_or_path: ModelName, *, images: bool = False) -> None:
    """Raises unless this names a supported language model, which takes images if `images`."""
    source = _open_as(LANGUAGE, name_or_path)
    config = families.configure(source.config)
    if images:
        families.require_images(config, source.name)


def _open_source(name: ModelName) -> Source:
    """The readers of `.lumora` and GGUF files are imported only for such a file."""
    if isinstance(name, Source):
        return name
    if not isinstance(name, str | os.PathLike) or _is_lumora_file(name):
        from lumora.models.packed import PackedSource

        return PackedSource(name if isinstance(name, formats.Archive) else formats.Archive(name))
    if shards := locate(name):
        from lumora.models.gguf.source import GgufSource

        return GgufSource(name, shards)
    if os.path.isfile(os.path.expanduser(name)):
        raise LumoraError(
            f"{os.fspath(name)} is a file, but not a GGUF or .lumora file: "
            "give the folder that holds config.json and model.safetensors"
        )
    return Source(name)


def _open_as(wanted: ModelKind, name: ModelName) -> Source:
    """Refuses a checkpoint of another kind. An unknown type is left to `families.find`."""
    source = _open_source(name)
    found = families.kind_of(source.config, default=wanted)
    if found is not wanted:
        if found is LANGUAGE:
            families.find(source.config, LANGUAGE)  # Never suggest a job that would fail too.
        raise wrong_kind(source, found, wanted)
    if wanted is not LANGUAGE and source.has_adapter_files:
        raise LumoraError(
            f"{source.name} holds an adapter, and only language models take one: merge it with "
            "PEFT's merge_and_unload, or move adapter_config.json away to use the model without it"
        )
    return source


def _is_lumora_file(name: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(name)
    if path.endswith(".lumora"):
        return not os.path.isdir(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return _LUMORA_MARK in file.read(64)
