"""Layers and losses. A layer holds settings; its parameters are a plain tree of tensors."""

from lumora.nn._attention import MultiheadAttention, attention
from lumora.nn._convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from lumora.nn._dropout import Dropout, dropout
from lumora.nn._layer import Layer
from lumora.nn._linear import Embedding, Linear
from lumora.nn._losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from lumora.nn._norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from lumora.nn._recurrent import GRU, LSTM
from lumora.nn._sequential import Residual, Sequential

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "Residual",
    "Sequential",
    "attention",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "mse_loss",
]
