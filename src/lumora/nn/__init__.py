"""Layers and losses. A layer holds settings; its parameters are a plain tree of tensors."""

from lumora.nn.layers.attention import MultiheadAttention, attention, multi_head_attention
from lumora.nn.layers.base import Layer
from lumora.nn.layers.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from lumora.nn.layers.dropout import Dropout, dropout
from lumora.nn.layers.linear import Embedding, Linear, linear
from lumora.nn.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from lumora.nn.layers.recurrent import GRU, LSTM
from lumora.nn.layers.sequential import Residual, Sequential
from lumora.nn.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss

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
    "linear",
    "mse_loss",
    "multi_head_attention",
]
