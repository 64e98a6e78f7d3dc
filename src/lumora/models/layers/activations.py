"""Activations as the library's models use them, ahead of a product."""

import numpy as np

import lumora as lm

_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def gelu(x: lm.Tensor, approximate: bool = False) -> lm.Tensor:
    """`lm.gelu`, with zeros for its subnormal results.

    Trained layers reach that far into the tail, and Intel's cores take over a hundred cycles for
    each product with such a value.
    """
    y = lm.gelu(x, approximate=approximate)
    return lm.where(lm.abs(y) < _SMALLEST_NORMAL, 0, y)
