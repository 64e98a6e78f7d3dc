"""The window functions that audio models make in their forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.special import scaled_bessel_i
from lumora.torch.aten.table import AtenOp, translates


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha + beta * lm.cos(lm.pi * x)


def _blackman(x: Tensor) -> Tensor:
    return _hamming(x, 0.42, 0.5) + 0.08 * lm.cos(2 * lm.pi * x)


def _kaiser(x: Tensor, beta: float = 12.0) -> Tensor:
    peak = lm.asarray(abs(beta), dtype=x.dtype)
    height = peak * lm.sqrt(1 - x * x)
    return lm.exp(height - peak) * scaled_bessel_i(0, height) / scaled_bessel_i(0, peak)


def _window(
    profile: Callable[..., Tensor], op: AtenOp, length: Any, periodic: bool = True, *settings: Any
) -> Tensor:
    """`profile` is defined on [-1, 1]. A periodic window leaves out its last point."""
    if length == 1:
        return lm.ones(1)
    steps = lm.astype(lm.arange(length), lm.float64)
    return profile(2 * steps / (length if periodic else length - 1) - 1, *settings)


for _name, _overloads, _profile in [
    ("bartlett", "default periodic", lambda x: 1 - lm.abs(x)),
    ("blackman", "default periodic", _blackman),
    ("hamming", "default periodic periodic_alpha periodic_alpha_beta", _hamming),
    ("kaiser", "default periodic beta", _kaiser),
]:
    for _overload in _overloads.split():
        translates(f"{_name}_window.{_overload}")(partial(_window, _profile))
