"""From a model's name to a compiled model."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models import families, kinds
from lumora.models.checks import non_negative, one_of, whole_number
from lumora.models.model import Model
from lumora.models.quantizing import BITS, quantize_weights
from lumora.models.source import Source
from lumora.models.weights import Weights

_DEFAULT_CONTEXT = 8192


def load_language_model(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    context: int | None = None,
    kv_cache: str | None = None,
    activations: str = "float32",
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """Load and compile a model from a folder, or by its name on the Hugging Face Hub.

    `search` is the time for measuring kernels, in seconds. `context` is the most positions that
    the model attends to: by default the checkpoint's own limit, up to 8,192.

    Three options trade exactness for speed: `quantize="q8"` or `"q4"` narrows the weights,
    `kv_cache="float16"` halves the cache, as is the default with `quantize`, and
    `activations="bfloat16"` rounds the input of each product with bfloat16 weights.

    `adapter` is a folder with a LoRA adapter, as `finetune` and PEFT write them.
    """
    one_of("quantize", quantize, (None, *BITS))
    if kv_cache is None:
        kv_cache = "float16" if quantize else "float32"
    one_of("kv_cache", kv_cache, ("float32", "float16"))
    one_of("activations", activations, ("float32", "bfloat16"))
    if quantize and activations != "float32":
        raise LumoraError(
            f"{activations} activations are for unquantised weights: drop quantize or activations"
        )
    if search is not None:
        search = non_negative("search", search) / 2  # Half for prompts, and half for decoding.
    source = Source(name_or_path)
    kinds.require(source, kinds.LANGUAGE)
    config = families.configure(source.config)
    most = config.max_position_embeddings
    context = whole_number(
        "context", min(most, _DEFAULT_CONTEXT) if context is None else context, 1
    )
    if context > most:
        raise LumoraError(
            f"a context of {context} is more than the {most} positions that {source.name} "
            f"was made for: ask for {most} or fewer"
        )
    low_rank = None
    if adapter is not None:
        from lumora.models.adapter import read_adapter

        low_rank = read_adapter(adapter, config, source.name)
    files = source.weight_files()
    stored = config.select(Weights(source.name, files))
    if activations == "bfloat16":
        _require_bfloat16(source.name, stored)
    chosen = {name: x for name, x in stored.items() if config.may_quantize(name)}
    weights = stored | quantize_weights(chosen, quantize, files) if quantize else stored
    network = families.network(config, weights, context, kv_cache, activations, low_rank)
    return Model(network, source, context, device=device, threads=threads, search=search)


def _require_bfloat16(model: str, weights: Mapping[str, NDArray[Any]]) -> None:
    for name, x in weights.items():
        if x.ndim == 2 and x.dtype != lm.bfloat16:
            raise LumoraError(
                f"bfloat16 activations need bfloat16 weights, but {model} stores {name} "
                f"as {x.dtype}: leave activations out"
            )
