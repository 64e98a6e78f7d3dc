"""Layers and losses. A layer holds settings; its parameters are a plain tree of tensors."""

from lumora.nn._layer import Layer
from lumora.nn._linear import Embedding, Linear
from lumora.nn._losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss

__all__ = [
    "Embedding",
    "Layer",
    "Linear",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "mse_loss",
]
