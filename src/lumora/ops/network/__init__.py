"""What neural networks need beyond the array API. Layouts and conventions are PyTorch's."""

from lumora.ops.network.activations import (
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_sigmoid,
    mish,
    one_hot,
    selu,
)
from lumora.ops.network.convolution import conv, conv_transpose
from lumora.ops.network.interpolation import grid_sample, resample, resize
from lumora.ops.network.norms import batch_norm, group_norm, layer_norm, rms_norm
from lumora.ops.network.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    adaptive_max_pool_indices,
    avg_pool,
    max_pool,
    max_pool_indices,
)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "adaptive_max_pool_indices",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "elu",
    "gelu",
    "grid_sample",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "max_pool",
    "max_pool_indices",
    "mish",
    "one_hot",
    "resample",
    "resize",
    "rms_norm",
    "selu",
]
