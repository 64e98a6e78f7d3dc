"""Layers and losses. A layer holds settings; its parameters are a plain tree of tensors."""

from typing import TYPE_CHECKING

from lumora.nn.layers.attention import MultiheadAttention as MultiheadAttention
from lumora.nn.layers.attention import attention as attention
from lumora.nn.layers.attention import attention_scores as attention_scores
from lumora.nn.layers.attention import multi_head_attention as multi_head_attention
from lumora.nn.layers.base import Layer as Layer
from lumora.nn.layers.convolution import Conv1d as Conv1d
from lumora.nn.layers.convolution import Conv2d as Conv2d
from lumora.nn.layers.convolution import Conv3d as Conv3d
from lumora.nn.layers.convolution import ConvTranspose1d as ConvTranspose1d
from lumora.nn.layers.convolution import ConvTranspose2d as ConvTranspose2d
from lumora.nn.layers.convolution import ConvTranspose3d as ConvTranspose3d
from lumora.nn.layers.dropout import Dropout as Dropout
from lumora.nn.layers.dropout import dropout as dropout
from lumora.nn.layers.linear import Embedding as Embedding
from lumora.nn.layers.linear import Linear as Linear
from lumora.nn.layers.linear import linear as linear
from lumora.nn.layers.norms import BatchNorm as BatchNorm
from lumora.nn.layers.norms import GroupNorm as GroupNorm
from lumora.nn.layers.norms import LayerNorm as LayerNorm
from lumora.nn.layers.norms import RMSNorm as RMSNorm
from lumora.nn.layers.recurrent import GRU as GRU
from lumora.nn.layers.recurrent import LSTM as LSTM
from lumora.nn.layers.sequential import Residual as Residual
from lumora.nn.layers.sequential import Sequential as Sequential
from lumora.nn.losses import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from lumora.nn.losses import cross_entropy as cross_entropy
from lumora.nn.losses import mse_loss as mse_loss
from lumora.nn.suppression import non_max_suppression as non_max_suppression

if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and go by the imports.
    __all__ = [name for name, x in globals().items() if callable(x)]
