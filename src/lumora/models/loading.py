"""From a model's name or path to its files, the kind of model they hold, and the loaded model."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora import formats
from lumora.errors import LumoraError
from lumora.models.architecture_choice import decoder_config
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
    SPEECH,
    TEXT_CLASSIFIER,
    ModelKind,
    wrong_kind,
)
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import Decoder, LowRank
from lumora.models.layers.kv_cache import KV_CACHE_TYPES
from lumora.models.model import Model
from lumora.models.quantization.cache import BITS, quantize_weights
from lumora.models.source import Source
from lumora.models.speech.transcriber import Transcriber
from lumora.models.text_classifier import TextClassifier

_ACTIVATIONS = "float32", "bfloat16"
_CLASSES = {
    ENCODER: Encoder,
    CLASSIFIER: Classifier,
    DIFFUSION: Diffusion,
    TEXT_CLASSIFIER: TextClassifier,
}
ModelName: TypeAlias = "str | os.PathLike[str] | formats.Archive | Source"
_LUMORA_MAGIC = b'"format":"lumora"'  # It is within the first 64 bytes of every `.lumora` file.


class _Precision(NamedTuple):
    quantize: str | None
    kv_cache: str | None
    activations: str | None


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
    from_transformers: bool = False,
) -> Model | Encoder | Classifier | TextClassifier | Transcriber | Diffusion:
    """Load and compile a model of whatever kind its checkpoint describes.

    `device`, `threads`, `search` and `from_transformers` apply to every kind. The other options
    are those of `load_language_model`. A speech recogniser takes `quantize` and `kv_cache` too.
    """
    _check_precision(quantize, kv_cache, activations)  # Before anything is downloaded.
    source = _open_source(name_or_path, from_transformers)
    kind = kind_of(source)
    shared: dict[str, Any] = {"device": device, "threads": threads, "search": search}
    language: dict[str, Any] = {"quantize": quantize, "context": context, "kv_cache": kv_cache}
    language |= {"activations": activations, "adapter": adapter, "cache_tokens": cache_tokens}
    if kind is LANGUAGE:
        return load_language_model(source, **shared, **language)
    if kind is SPEECH:
        shared |= {name: language.pop(name) for name in ("quantize", "kv_cache")}
    if activations == "float32":  # Every kind of model computes in float32 already.
        del language["activations"]
    if given := [name for name, value in language.items() if value is not None]:
        raise LumoraError(
            f"{source.name} is {kind.noun}, and only language models take {' or '.join(given)}: "
            "leave that out"
        )
    if kind is SPEECH:
        return load_transcriber(source, **shared)
    return _CLASSES[kind](_open_as(kind, source), **shared)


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
    from_transformers: bool = False,
) -> Model:
    """Load and compile a model from a folder, a GGUF or `.lumora` file, or by its name on the Hub.

    A GGUF file on the Hugging Face Hub is named by its type, as in `owner/model-GGUF:Q4_K_M`.

    `search` is the time for measuring kernels, in seconds. `context` is the most positions that
    the model attends to: by default its own limit, as far as memory allows. `cache_tokens` is
    the positions that the cache holds for all sequences together: at least one context.

    Three options trade exactness for speed: `quantize="q8"` or `"q4"` narrows the weights,
    `kv_cache="float16"` halves the cache, as is the default with quantised weights, and `"int8"`
    nearly halves it again, and `activations="bfloat16"` rounds the input of each product with
    bfloat16 weights. A float16 cache becomes float32 if a key or value overflows it. On a device
    with tensor cores, a prompt's activations are rounded to the type of 16-bit weights, unless
    `activations="float32"`.

    `adapter` is a folder with a LoRA adapter, as `finetune` and PEFT write them. It takes the
    place of an adapter that lies in the model's own folder, which is otherwise applied.

    An architecture that the library lacks is imported from Transformers. With `from_transformers`,
    so is one that it has.

    A `.lumora` file has the options that it was exported with as its defaults.
    """
    _check_precision(quantize, kv_cache, activations)
    if search is not None:
        search = non_negative("search", search) / 2  # Half for prefill, and half for decode.
    source = _open_as(LANGUAGE, _open_source(name_or_path, from_transformers))
    precision = _Precision(quantize, kv_cache, activations)
    network, cache_tokens = _decoder(
        source, LANGUAGE, precision, context, cache_tokens, adapter, device
    )
    draft_loader = partial(_load_draft, network, cache_tokens, device, threads)
    return Model(
        network, source, cache_tokens, draft_loader, device=device, threads=threads, search=search
    )


def _load_draft(
    target: Decoder,
    cache_tokens: int,
    device: Any,
    threads: int | None,
    name: str,
    check: Callable[[Source, DecoderConfig], None],
) -> Model:
    """A model to draft for `target`. `check` may refuse it before any weight is downloaded."""
    source = _open_as(LANGUAGE, name)
    config = decoder_config(source)
    check(source, config)
    # A draft's errors cost only speed, so it is quantised whenever the target is.
    is_target_quantized = not all(isinstance(x, np.ndarray) for x in target.weights.values())
    return load_language_model(
        source,
        quantize="q8" if is_target_quantized and not source.is_quantized else None,
        context=min(target.context, config.max_position_embeddings),
        cache_tokens=cache_tokens,
        # Each rank of a mesh has all of it, since it is too small to gain from sharding.
        device=getattr(device, "device", device),
        threads=threads,
    )


def load_transcriber(
    name_or_path: ModelName,
    *,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    kv_cache: str | None = None,
) -> Transcriber:
    """Load and compile a Whisper model. The options are those of `load_language_model`."""
    _check_precision(quantize, kv_cache, None)
    if search is not None:
        search = non_negative("search", search) / 3  # For the encoder, prefill and decode.
    source = _open_as(SPEECH, name_or_path)
    precision = _Precision(quantize, kv_cache, None)
    network, cache_tokens = _decoder(source, SPEECH, precision, None, None, None, device)
    return Transcriber(network, source, cache_tokens, device=device, threads=threads, search=search)


def _decoder(
    source: Source,
    kind: ModelKind,
    precision: _Precision,
    context: int | None,
    cache_tokens: int | None,
    adapter: str | os.PathLike[str] | None,
    device: Any,
) -> tuple[Decoder, int]:
    """The network with its weights, and the positions that its KV cache is to hold."""
    config, (quantize, kv_cache, activations) = decoder_config(source, kind), precision
    if not quantize:
        activations = activations or source.defaults.only("activations", None, *_ACTIVATIONS)
        kv_cache = kv_cache or source.defaults.only("kv_cache", None, *KV_CACHE_TYPES)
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
    return families.network(config, weights, context, kv_cache, activations, low_rank), cache_tokens


def load_encoder(
    name_or_path: ModelName,
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    max_length: int | None = None,
) -> Encoder:
    """Load and compile a text encoder. With `max_length`, texts are cut to that many tokens."""
    source = _open_as(ENCODER, name_or_path)
    return Encoder(source, max_length, device=device, threads=threads, search=search)


def load_classifier(
    name_or_path: ModelName,
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> Classifier:
    """Load and compile an image classifier."""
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
    one_of("kv_cache", kv_cache, (None, *KV_CACHE_TYPES))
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
    return families.kind_of(_open_source(name_or_path))


def check_language_model(name_or_path: ModelName, *, images: bool = False) -> None:
    """Raises unless this names a supported language model, which takes images if `images`."""
    source = _open_as(LANGUAGE, name_or_path)
    config = decoder_config(source)
    if images:
        families.require_images(config, source.name)


def _open_source(name: ModelName, from_transformers: bool = False) -> Source:
    source = _find_source(name)
    if from_transformers and type(source) is not Source:
        raise LumoraError(
            f"{source.name} is not a Transformers checkpoint: leave from_transformers out"
        )
    source.is_always_imported |= from_transformers
    return source


def _find_source(name: ModelName) -> Source:
    """The readers of `.lumora` and GGUF files are imported only for such a file."""
    if isinstance(name, Source):
        return name
    if not isinstance(name, str | os.PathLike) or _is_lumora_file(name):
        from lumora.models.packed import PackedSource

        return PackedSource(name if isinstance(name, formats.Archive) else formats.Archive(name))
    if shards := locate(name):
        from lumora.models.gguf.encoders import GgufEncoderSource, is_encoder
        from lumora.models.gguf.source import GgufSource

        return (GgufEncoderSource if is_encoder(shards) else GgufSource)(name, shards)
    if os.path.isfile(os.path.expanduser(name)):
        raise LumoraError(
            f"{os.fspath(name)} is a file, but not a GGUF or .lumora file: "
            "give the folder that holds config.json and model.safetensors"
        )
    return Source(name)


def _open_as(wanted: ModelKind, name: ModelName) -> Source:
    """Refuses a checkpoint of another kind. An unknown type is left to `family_of`."""
    source = _open_source(name)
    found = families.kind_of(source, wanted)
    if found is not wanted:
        if found is LANGUAGE and not source.config.get("architectures"):
            families.find(source.config, LANGUAGE)  # Do not suggest `generate` if that fails too.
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
        return _LUMORA_MAGIC in file.read(64)
