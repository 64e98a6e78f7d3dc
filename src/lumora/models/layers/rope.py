"""Rotary position embeddings: their frequencies, their tables, and the rotation."""

import math

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.kv_cache import KVCache


def rope_frequencies(config: Settings, head_dim: int) -> NDArray[np.float32]:
    """Radians per position for each pair of a head's channels.

    They are rounded to float32 where Transformers rounds: a far position magnifies the last bit.
    """
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.section(section)
    is_flat = not any(isinstance(x, dict) for x in rope.values.values())
    config.expect(is_flat, section, "the same for all layers")
    config.refuse("rope_interleaved")
    config.only("partial_rotary_factor", 1)
    rope.only("partial_rotary_factor", 1)
    type_key = "rope_type" if rope.get("rope_type") else "type"
    rope_type = rope.only(type_key, "default", "linear", "llama3")
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    unscaled = np.reciprocal(theta ** exponents.astype(np.float64), dtype=np.float32)
    unscaled = unscaled / _gguf_divisors(config, len(unscaled))
    factor = 1 if rope_type == "default" else rope.number("factor")
    if rope_type != "llama3":
        return np.asarray(unscaled / factor, np.float32)
    # Llama 3 scales only wavelengths longer than its original context, with a smooth transition.
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    rope.expect(high > low, "high_freq_factor", "above low_freq_factor")
    # As in Transformers, a length at the top level overrules the one among the rope's settings.
    name = "original_max_position_embeddings"
    source = rope if config.get(name) is None else config
    original = source.size(name, config.get("max_position_embeddings"))
    smooth = np.clip((original / (2 * math.pi / unscaled) - low) / (high - low), 0, 1)
    return np.asarray((1 - smooth) * unscaled / factor + smooth * unscaled, np.float32)


def _gguf_divisors(config: Settings, pairs: int) -> NDArray[np.float32]:
    """GGUF files give Llama 3's scaling as a divisor for each frequency."""
    name = "rope_frequency_divisors"
    values = config.get(name, [1] * pairs)
    is_valid = isinstance(values, list) and len(values) == pairs
    is_valid = is_valid and all(isinstance(x, int | float) and x > 0 for x in values)
    config.expect(is_valid, name, f"a list of {pairs} positive numbers")
    return np.array(values, np.float32)


class Rope:
    """Rotates channel `i` of a head with channel `i + head_dim / 2`, by its position's angle."""

    def __init__(self, frequencies: NDArray[np.float32], context: int) -> None:
        angles = np.arange(context, dtype=np.float32)[:, None, None] * frequencies
        self._cos = np.cos(angles)
        self._signed_sin = np.sin(angles) * np.array([[-1], [1]], np.float32)

    def __call__(self, x: lm.Tensor, cache: KVCache) -> lm.Tensor:
        """`x` is `[..., tokens, head_dim]`: the step's last tokens."""
        *heads, tokens, head_dim = x.shape
        cos, signed_sin = (
            cache.at_positions(table, tokens) for table in (self._cos, self._signed_sin)
        )
        halves = x.reshape(*heads, tokens, 2, head_dim // 2)
        return (halves * cos + lm.flip(halves, axis=-2) * signed_sin).reshape(x.shape)
