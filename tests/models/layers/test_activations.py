"""The library's activations, against float64."""

import math

import numpy as np
import pytest
import torch

import lumora as lm
from lumora.models.layers.activations import gelu


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_drops_only_subnormal_results(approximate):
    x = np.append(np.linspace(-15, 15, 3001), [np.nan, np.inf]).astype(np.float32)
    wide = torch.from_numpy(x).double()
    if approximate:
        exact = wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        exact = wide * torch.erfc(-wide / math.sqrt(2)) / 2
    is_subnormal = (exact.abs() < 2.0**-126).numpy()
    found = np.asarray(lm.compile(lambda x: gelu(x, approximate), search=0)(x))
    assert exact.float().numpy()[is_subnormal].any()
    np.testing.assert_allclose(found, np.where(is_subnormal, 0, exact.numpy()), rtol=1e-5)
