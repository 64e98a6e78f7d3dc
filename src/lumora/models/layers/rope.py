"""Rotary position embeddings: their frequencies, their scaling, and the rotation."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.kv_cache import KVCache, Size

# A table for this many positions takes milliseconds to fill. With a longer context, each step
# computes the angles of its own tokens, so that positions which are never used cost nothing.
_MAX_TABLE_POSITIONS = 8192
_SIGNS = np.array([[-1], [1]], np.float32)
Frequencies = NDArray[np.float32]


class RopeConfig(NamedTuple):
    frequencies: Frequencies  # Radians per position, for each pair of channels that is rotated.
    attention_factor: float = 1.0  # It multiplies the rotated channels.
    extended_context: int = 0  # The positions that YaRN stretches the original context to.


def read_rope(config: Settings, head_dim: int, partial: float | None = None) -> RopeConfig:
    """`partial` is the default `partial_rotary_factor`, in a family that has that setting.

    Frequencies are rounded to float32 where Transformers rounds: a far position magnifies the
    last bit.
    """
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.section(section)
    is_flat = not any(isinstance(x, dict) for x in rope.values.values())
    config.expect(is_flat, section, "the same for all layers")
    config.refuse("rope_interleaved")
    type_key = "rope_type" if rope.get("rope_type") else "type"
    rope_type = rope.only(type_key, "default", "linear", "llama3", "yarn")
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    rotary_dim = _rotary_dim(config, rope, head_dim, partial)
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / rotary_dim
    plain = np.reciprocal(theta ** exponents.astype(np.float64), dtype=np.float32)
    unscaled = np.asarray(plain / _gguf_divisors(config, len(plain)), np.float32)
    if rope_type == "default":
        return RopeConfig(unscaled)
    if rope_type == "linear":
        return RopeConfig(np.asarray(unscaled / rope.number("factor"), np.float32))
    # As in Transformers, a length at the top level overrules the one among the rope's settings.
    name = "original_max_position_embeddings"
    source = rope if config.get(name) is None else config
    original = source.size(name, config.get("max_position_embeddings"))
    if rope_type == "llama3":
        return _llama3(rope, unscaled, original)
    factor = rope.number("factor", config.size("max_position_embeddings", original) / original)
    return _yarn(rope, unscaled, original, factor, theta)


def _rotary_dim(config: Settings, rope: Settings, head_dim: int, default: float | None) -> int:
    name = "partial_rotary_factor"
    if default is None:
        config.only(name, 1)
        rope.only(name, 1)
        return head_dim
    source = config if rope.get(name) is None else rope
    rotary_dim = int(head_dim * source.number(name, default))
    is_valid = 0 < rotary_dim <= head_dim and rotary_dim % 2 == 0
    source.expect(is_valid, name, f"a fraction that leaves an even number of {head_dim} channels")
    return rotary_dim


def _llama3(rope: Settings, unscaled: Frequencies, original: int) -> RopeConfig:
    """Only wavelengths longer than the original context are scaled, with a smooth transition."""
    factor = rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    rope.expect(high > low, "high_freq_factor", "above low_freq_factor")
    smooth = np.clip((original / (2 * math.pi / unscaled) - low) / (high - low), 0, 1)
    return RopeConfig(np.asarray((1 - smooth) * unscaled / factor + smooth * unscaled, np.float32))


def _yarn(
    rope: Settings, unscaled: Frequencies, original: int, factor: float, theta: float
) -> RopeConfig:
    """A pair that turns over `beta_fast` times in the original context keeps its frequency.

    One that turns under `beta_slow` times is slowed by `factor`, and those between are blended.
    """
    pairs = len(unscaled)
    rope.expect(theta > 1, "rope_theta", "above 1 for YaRN")

    def pair_that_turns(name: str, default: int) -> float:
        turns = rope.number(name) if rope.get(name) else default
        return pairs * math.log(original / (2 * math.pi * turns), theta)

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", default="truncate" not in rope.values):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    frequencies = np.asarray(slowed * (unscaled / factor) + (1 - slowed) * unscaled, np.float32)
    implied = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        implied = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return RopeConfig(frequencies, rope.number("attention_factor", implied), int(factor * original))


def _gguf_divisors(config: Settings, pairs: int) -> Frequencies:
    """GGUF files give Llama 3's scaling as a divisor for each frequency."""
    name = "rope_frequency_divisors"
    values = config.get(name, [1] * pairs)
    is_valid = isinstance(values, list) and len(values) == pairs
    is_valid = is_valid and all(isinstance(x, int | float) and x > 0 for x in values)
    config.expect(is_valid, name, f"a list of {pairs} positive numbers")
    return np.array(values, np.float32)


class Rope:
    """With `n` frequencies, it rotates channel `i` of a head with channel `i + n`.

    Any channels after the first `2 * n` are left as they are.
    """

    def __init__(self, config: RopeConfig, context: int) -> None:
        self._frequencies, self._factor = config.frequencies, config.attention_factor
        self._context = context

    def __call__(self, x: lm.Tensor, cache: KVCache) -> lm.Tensor:
        """`x` is `[..., tokens, head_dim]`: the step's last tokens."""
        *heads, tokens, head_dim = x.shape
        pairs = len(self._frequencies)
        if head_dim != 2 * pairs:
            return lm.concat([self(x[..., : 2 * pairs], cache), x[..., 2 * pairs :]], axis=-1)
        cos, signed_sin = self._cos_and_signed_sin(cache, tokens)
        halves = x.reshape(*heads, tokens, 2, pairs)
        return (halves * cos + lm.flip(halves, axis=-2) * signed_sin).reshape(x.shape)

    def _cos_and_signed_sin(self, cache: KVCache, tokens: Size) -> list[lm.Tensor]:
        if self._context <= _MAX_TABLE_POSITIONS:
            return [cache.at_positions(table, tokens) for table in self._tables]
        angles = cache.positions(tokens).astype(lm.float32)[:, None, None] * self._frequencies
        return [lm.cos(angles) * self._factor, lm.sin(angles) * (_SIGNS * self._factor)]

    @cached_property
    def _tables(self) -> list[NDArray[np.float32]]:
        angles = np.arange(self._context, dtype=np.float32)[:, None, None] * self._frequencies
        return [np.cos(angles) * self._factor, np.sin(angles) * (_SIGNS * self._factor)]
