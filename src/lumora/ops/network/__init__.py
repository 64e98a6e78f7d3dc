"""What neural networks need beyond the array API. Layouts and conventions are PyTorch's."""

from typing import TYPE_CHECKING

from lumora.ops.network.activations import elu as elu
from lumora.ops.network.activations import gelu as gelu
from lumora.ops.network.activations import hard_sigmoid as hard_sigmoid
from lumora.ops.network.activations import hard_swish as hard_swish
from lumora.ops.network.activations import leaky_relu as leaky_relu
from lumora.ops.network.activations import log_sigmoid as log_sigmoid
from lumora.ops.network.activations import mish as mish
from lumora.ops.network.activations import one_hot as one_hot
from lumora.ops.network.activations import selu as selu
from lumora.ops.network.convolution import conv as conv
from lumora.ops.network.convolution import conv_transpose as conv_transpose
from lumora.ops.network.interpolation import grid_sample as grid_sample
from lumora.ops.network.interpolation import resample as resample
from lumora.ops.network.interpolation import resize as resize
from lumora.ops.network.norms import batch_norm as batch_norm
from lumora.ops.network.norms import group_norm as group_norm
from lumora.ops.network.norms import layer_norm as layer_norm
from lumora.ops.network.norms import rms_norm as rms_norm
from lumora.ops.network.pooling import adaptive_avg_pool as adaptive_avg_pool
from lumora.ops.network.pooling import adaptive_max_pool as adaptive_max_pool
from lumora.ops.network.pooling import adaptive_max_pool_indices as adaptive_max_pool_indices
from lumora.ops.network.pooling import avg_pool as avg_pool
from lumora.ops.network.pooling import max_pool as max_pool
from lumora.ops.network.pooling import max_pool_indices as max_pool_indices

if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and go by the imports.
    __all__ = [name for name, x in globals().items() if callable(x)]
