"""The least work that a forward pass needs: the roofline that measured rates are compared with."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from lumora.models.layers.config import HEAD
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.kv_cache import position_bytes


class Cost(NamedTuple):
    """Bytes of weights and cache read, and operations in products (a multiply-add is two)."""

    bytes: int
    flops: int


def distinct_weights(network: Decoder) -> list[Any]:
    """Tied matrices count once. They start at one address, or are one quantised object."""
    weights = network.weights.values()
    return [*{x.ctypes.data if isinstance(x, np.ndarray) else id(x): x for x in weights}.values()]


def forward_cost(network: Decoder, tokens: int, length: int) -> Cost:
    config, bytes_read, multiply_adds = network.config, 0.0, 0.0
    for name, x in network.weights.items():
        # At best, all tokens choose the same experts. Only the last token reaches the head.
        fraction = config.read_fraction(name)
        bytes_read += x.nbytes * fraction
        if x.ndim == 2:
            multiply_adds += x.size * fraction * (1 if name == HEAD else tokens)
    for shape, window in zip(config.kv_shapes(), config.windows, strict=True):
        window, key_and_value = window or length, shape.key_dim + shape.value_dim
        pairs = _attended_pairs(length, window) - _attended_pairs(length - tokens, window)
        multiply_adds += key_and_value * config.num_attention_heads * pairs
        bytes_read += position_bytes(shape, network.cache_dtype) * min(length, window + tokens - 1)
    # Each token reads a recurrent state with its key and its query, and adds to it.
    state_elements = sum(prod(shape) for layer in config.state_shapes() for shape in layer)
    multiply_adds += 3 * state_elements * tokens
    bytes_read += 4 * state_elements
    return Cost(round(bytes_read), 2 * round(multiply_adds))


def _attended_pairs(length: int, window: int) -> int:
    """How many keys the first `length` queries attend to, in total."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window
