"""How many positions a language model is loaded for."""

from typing import Any

from lumora.errors import LumoraError
from lumora.models.checks import length_within, whole_number
from lumora.models.layers.config import DecoderConfig
from lumora.models.source import Source

_DEFAULT_MAX_CONTEXT = 8192
_MAX_CACHE_TOKENS = 1 << 26  # The engine lists its pages in memory, so their number is bounded.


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
    if context is None:
        context = source.defaults.size("context", min(limit, _DEFAULT_MAX_CONTEXT))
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
