"""How many positions a language model is loaded for."""

import os
from math import inf
from typing import Any

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checks import length_within, whole_number
from lumora.models.engine.sizes import cache_sizes
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import TENSOR_CORE_CHUNK
from lumora.models.source import Source

_MIN_DEFAULT_CONTEXT = 8192  # Even with little memory, since unused cache takes none.
_MAX_CACHE_TOKENS = 1 << 26  # Far more than any memory holds, and slots are numbered in int32.
_MODELS_SHARE = 3 / 4  # Of the device's memory, as in the service's default budget.
# Of the budget left after the weights. The rest is for other models, or for widening to float32.
_CACHE_SHARE = 1 / 2


def choose_context(
    source: Source,
    config: DecoderConfig,
    context: int | None,
    cache_tokens: int | None,
    *,
    kv_cache: str,
    weight_bytes: int,
    device: Any,
) -> tuple[int, int]:
    """`context` and `cache_tokens`, checked, and with defaults for those that are None."""
    limit = config.max_position_embeddings
    if context is None:  # A file's own default may have been chosen on a larger machine.
        wanted = source.defaults.size("context", min(limit, _MAX_CACHE_TOKENS))
        context = _longest_that_fits(config, wanted, getattr(lm, kv_cache), weight_bytes, device)
    context = length_within("context", context, 1, limit, source.name)
    cache_tokens = max(context, whole_number("cache_tokens", cache_tokens or 0, 0))
    if cache_tokens > _MAX_CACHE_TOKENS:
        raise LumoraError(f"cache_tokens must be at most {_MAX_CACHE_TOKENS}, not {cache_tokens}")
    return context, cache_tokens


def check_context(
    source: Source, config: DecoderConfig, context: int | None, cache_tokens: int | None
) -> None:
    """Refuses bad values before any weight is downloaded."""
    choose_context(
        source, config, context, cache_tokens, kv_cache="float32", weight_bytes=0, device="cpu"
    )


def _longest_that_fits(
    config: DecoderConfig, context: int, dtype: Any, weight_bytes: int, device: Any
) -> int:
    """`context` if it fits, or else a power of two, so that similar machines choose the same."""
    if context <= _MIN_DEFAULT_CONTEXT:
        return context
    # The ranks of a mesh must all choose the same, whatever memory each has.
    memory = lm.device_memory(device) if isinstance(device, str) else None
    if memory is None:
        return _MIN_DEFAULT_CONTEXT
    budget = (min(memory * _MODELS_SHARE, _stated_budget()) - weight_bytes) * _CACHE_SHARE
    while context > _MIN_DEFAULT_CONTEXT:
        sizes = cache_sizes(config, context, context, TENSOR_CORE_CHUNK)
        if sizes.nbytes(config, dtype) <= budget:
            break
        context = 1 << ((context - 1).bit_length() - 1)
    return context


def _stated_budget() -> float:
    text = os.environ.get("LUMORA_MEMORY", "").strip()
    if text and not text.isdecimal():
        raise LumoraError(f"LUMORA_MEMORY must be a whole number of bytes, not {text!r}")
    return float(text) if text else inf
