"""The least work that a forward pass needs, to set measured rates against."""

from typing import NamedTuple

from lumora.models.config import EMBEDDING, HEAD
from lumora.models.llama import Llama
from lumora.models.quantized import Quantized


class Cost(NamedTuple):
    """Bytes of weights and cache read, and operations in products (a multiply-add is two)."""

    bytes: int
    flops: int


def bytes_per_weight(network: Llama) -> float:
    # Tied matrices start at one address, and count once.
    distinct = {
        (x.codes if isinstance(x, Quantized) else x).ctypes.data: x
        for x in network.weights.values()
    }.values()
    return sum(x.nbytes for x in distinct) / sum(x.size for x in distinct)


def forward_cost(network: Llama, tokens: int, length: int) -> Cost:
    config = network.config
    # Only a few rows of the embedding are read, and only the last token reaches the head.
    read = {name: x for name, x in network.weights.items() if name != EMBEDDING}
    products = sum(x.size * (1 if n == HEAD else tokens) for n, x in read.items() if x.ndim == 2)
    key_and_value = 2 * config.num_hidden_layers * config.head_dim
    unmasked = tokens * length - tokens * (tokens - 1) // 2
    attention = key_and_value * config.num_attention_heads * unmasked
    cache = key_and_value * config.num_key_value_heads * length * network.cache_dtype.itemsize
    return Cost(sum(x.nbytes for x in read.values()) + cache, 2 * (products + attention))
