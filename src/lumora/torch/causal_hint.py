"""Keeps PyTorch's transformer modules from reading a mask's values while they are traced.

Without `is_causal`, they compare the mask with a causal one in Python, only to choose a kernel.
Dynamo would then leave the whole module to eager PyTorch, and `torch.export` would fail. Applying
the mask as it is gives the same result.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules import transformer


def _hint_alone(
    mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None
) -> bool:
    return is_causal is True


def substitute_in_dynamo() -> None:
    """Dynamo has one table of substitutes, so this holds for other back ends in the process too."""
    torch.compiler.substitute_in_graph(transformer._detect_is_causal_mask)(_hint_alone)


@contextmanager
def substituted_for_export() -> Iterator[None]:
    original, transformer._detect_is_causal_mask = transformer._detect_is_causal_mask, _hint_alone
    try:
        yield
    finally:
        transformer._detect_is_causal_mask = original
