"""Attention and its relatives as plain maths, each with its spelling for PyTorch's fused kernels.

`xp` is `lumora` or `torch`: both compilers are given the very same code.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

Array = Any

CAP = 50.0
WINDOW = 256


def scores(q: Array, k: Array) -> Array:
    return q @ k.mT / math.sqrt(q.shape[-1])


def plain(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    return xp.softmax(scores(q, k), axis=-1) @ v


def causal(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    positions = xp.arange(q.shape[-2])
    seen = positions[None, :] <= positions[:, None]
    return xp.softmax(xp.where(seen, scores(q, k), -math.inf), axis=-1) @ v


def capped(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    return xp.softmax(CAP * xp.tanh(scores(q, k) / CAP), axis=-1) @ v


def alibi(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    heads, positions = q.shape[-3], xp.arange(q.shape[-2], dtype=xp.float32)
    slopes = 2.0 ** (-8 * xp.arange(1, heads + 1, dtype=xp.float32) / heads)
    bias = slopes[:, None, None] * abs(positions[:, None] - positions[None, :])
    return xp.softmax(scores(q, k) - bias, axis=-1) @ v


def window(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    positions = xp.arange(q.shape[-2])
    behind = positions[:, None] - positions[None, :]
    seen = (behind >= 0) & (behind < WINDOW)
    return xp.softmax(xp.where(seen, scores(q, k), -math.inf), axis=-1) @ v


def sigmoid(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    return xp.sigmoid(scores(q, k) - math.log(k.shape[-2])) @ v


class Flex(NamedTuple):
    """A variant in FlexAttention's terms: a change to each score, and which scores count."""

    score_mod: Callable[..., Array] | None = None
    mask_mod: Callable[..., Array] | None = None


def flex_forms(heads: int) -> dict[str, Flex]:
    """FlexAttention always normalises by softmax, so it has no form of `sigmoid`."""
    slopes = 2.0 ** (-8 * torch.arange(1, heads + 1) / heads)
    return {
        "capped": Flex(lambda score, b, h, i, j: CAP * torch.tanh(score / CAP)),
        "alibi": Flex(lambda score, b, h, i, j: score - slopes[h] * abs(i - j)),
        "window": Flex(mask_mod=lambda b, h, i, j: (i >= j) & (i - j < WINDOW)),
    }


VARIANTS = {form.__name__: form for form in (plain, causal, capped, alibi, window, sigmoid)}
