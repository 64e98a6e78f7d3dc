"""The activation functions, under the names that checkpoints give them."""

from collections.abc import Callable
from functools import partial

import lumora as lm
from lumora.models.layers.quantized import SMALLEST_NORMAL


def gelu(x: lm.Tensor, approximate: bool = False) -> lm.Tensor:
    """`lm.gelu`, with its subnormal results flushed to zero.

    Trained layers reach that far into the tail, and Intel's cores take over a hundred cycles for
    each product with such a value.
    """
    y = lm.gelu(x, approximate=approximate)
    return lm.where(lm.abs(y) < SMALLEST_NORMAL, 0, y)


TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")  # Three names for one function.
ACTIVATIONS: dict[str, Callable[[lm.Tensor], lm.Tensor]] = {
    "gelu": gelu,
    "relu": lm.relu,
    "silu": lm.silu,
    "swish": lm.silu,
    **dict.fromkeys(TANH_GELUS, partial(gelu, approximate=True)),
}
