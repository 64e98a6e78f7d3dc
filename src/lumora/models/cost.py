"""The least work that a forward pass needs: the roofline that measured rates are compared with."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lumora.models.layers.config import HEAD
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.kv_cache import position_bytes

_LAYER = re.compile(r"\.(\d+)\.")
_KV_PROJECTION = re.compile(r"\.[kv]_proj\.")


class Cost(NamedTuple):
    """Bytes of weights and cache read, and operations in products (a multiply-add is two).

    `flops_by_type` divides the operations by the name of the type that they multiply.
    """

    bytes: int
    flops: int
    flops_by_type: Mapping[str, int]

    def least_seconds(self, limits: Any) -> dict[str, float]:
        """The time for "memory" and for "arithmetic", at the rates that `lm.limits` measured.

        Operations of a type whose peak rate is unknown are not counted.
        """
        work = [(flops, limits.peak(name)) for name, flops in self.flops_by_type.items()]
        return {
            "memory": self.bytes / limits.bandwidth(self.bytes),
            "arithmetic": sum(flops / peak for flops, peak in work if peak),
        }


def distinct_weights(network: Decoder) -> list[Any]:
    """Tied matrices count once. They start at one address, or are one quantised object."""
    weights = network.weights.values()
    return [*{x.ctypes.data if isinstance(x, np.ndarray) else id(x): x for x in weights}.values()]


def forward_cost(
    network: Decoder, tokens: int, length: int, tensor_core_types: Collection[Any] = ()
) -> Cost:
    config, bytes_read, multiply_adds = network.config, 0.0, Counter[str]()
    last_layer = config.num_hidden_layers - 1
    half_types = tensor_core_types if tokens > 1 else ()
    for name, x in network.weights.items():
        fraction = config.read_fraction(name)  # At best, all tokens choose the same experts.
        bytes_read += x.nbytes * fraction
        if x.ndim == 2:
            rows = tokens if _runs_for_every_token(name, last_layer) else 1
            multiply_adds[_operand_type(network, x, half_types)] += round(x.size * fraction) * rows
    for layer, shape in enumerate(config.kv_shapes()):
        window, key_and_value = config.windows[layer] or length, shape.key_dim + shape.value_dim
        queries = 1 if layer == last_layer else tokens
        pairs = _attended_pairs(length, window) - _attended_pairs(length - queries, window)
        operands = "float16" if half_types else "float32"
        multiply_adds[operands] += key_and_value * config.num_attention_heads * pairs
        bytes_read += position_bytes(shape, network.cache_dtype) * min(length, window + tokens - 1)
    # Each token reads a recurrent state with its key and its query, and adds to it.
    state_elements = sum(prod(shape) for layer in config.state_shapes() for shape in layer)
    multiply_adds["float32"] += 3 * state_elements * tokens
    bytes_read += 4 * state_elements
    flops = {name: 2 * count for name, count in multiply_adds.items() if count}
    return Cost(round(bytes_read), sum(flops.values()), flops)


def _runs_for_every_token(name: str, last_layer: int) -> bool:
    """The head and the last layer, but for its keys and values, run only for the last token."""
    layer = _LAYER.search(name)
    if layer and int(layer[1]) == last_layer:
        return bool(_KV_PROJECTION.search(name))
    return name != HEAD


def _operand_type(network: Decoder, matrix: Any, half_types: Collection[Any]) -> str:
    if not isinstance(matrix, np.ndarray):
        return "int8"  # The fastest instruction that any quantised product can use.
    return matrix.dtype.name if matrix.dtype in half_types else network.activations or "float32"


def _attended_pairs(length: int, window: int) -> int:
    """How many keys the first `length` queries attend to, in total."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window
