"""The least work that a forward pass needs, to set measured rates against."""

from typing import Any, NamedTuple

import numpy as np

from lumora.models.checkpoints.config import HEAD
from lumora.models.layers.decoder import Decoder


class Cost(NamedTuple):
    """Bytes of weights and cache read, and operations in products (a multiply-add is two)."""

    bytes: int
    flops: int


def _distinct(network: Decoder) -> list[Any]:
    # Tied matrices are one object, or start at one address, and count once.
    distinct = {
        x.ctypes.data if isinstance(x, np.ndarray) else id(x): x for x in network.weights.values()
    }.values()
    return list(distinct)


def weight_bytes(network: Decoder) -> int:
    return sum(x.nbytes for x in _distinct(network))


def bytes_per_weight(network: Decoder) -> float:
    return weight_bytes(network) / sum(x.size for x in _distinct(network))


def forward_cost(network: Decoder, tokens: int, length: int) -> Cost:
    config, read, products = network.config, 0.0, 0.0
    for name, x in network.weights.items():
        # At the least, all tokens choose the same experts. Only the last token reaches the head.
        share = config.share(name)
        read += x.nbytes * share
        products += x.size * share * (1 if name == HEAD else tokens) if x.ndim == 2 else 0
    key_and_value = 2 * config.head_dim
    position_bytes = key_and_value * config.num_key_value_heads * network.cache_dtype.itemsize
    for window in (window or length for window in config.windows):
        unmasked = _pairs(length, window) - _pairs(length - tokens, window)
        products += key_and_value * config.num_attention_heads * unmasked
        read += position_bytes * min(length, window + tokens - 1)
    return Cost(round(read), 2 * round(products))


def _pairs(length: int, window: int) -> int:
    """How many keys the first `length` queries see between them."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window
