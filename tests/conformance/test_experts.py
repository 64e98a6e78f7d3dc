"""Tokens grouped by quantised expert, against each token's own product in NumPy."""

import numpy as np

import lumora as lm
from lumora.models.layers.experts import apply_experts
from lumora.models.layers.quantized import Quantized
from lumora.models.layers.stacking import MatrixStack

COUNT, TOP_K, OUTPUTS, BLOCKS = 3, 2, 32, 2


def test_a_prompt_is_grouped_by_expert(device):
    random = np.random.default_rng(0)
    codes = random.integers(-128, 128, (COUNT, OUTPUTS, BLOCKS, 32), np.int8)
    stack = MatrixStack([Quantized(x, np.ones((OUTPUTS, BLOCKS), np.float16)) for x in codes])

    def layer(x, chosen):
        return apply_experts(lambda rows, i: stack[i].product(rows), x, chosen, COUNT)

    tokens = lm.Dim("tokens", max=20, buckets=())
    compiled = lm.compile(layer, device=device, dynamic={"x": {0: tokens}, "chosen": {0: tokens}})
    # Whole numbers whose largest in each block is 127 are quantised exactly.
    x = random.integers(-127, 128, (19, 1, BLOCKS * 32)).astype(np.float32)
    x[..., ::32] = 127
    mixed = random.integers(0, COUNT, (19, TOP_K), np.int32)
    for chosen in (mixed, np.ones_like(mixed), mixed[:2]):
        own = x[: len(chosen)]
        expected = codes.reshape(COUNT, OUTPUTS, -1)[chosen] @ own[..., None].astype(np.float64)
        np.testing.assert_array_equal(compiled(own, chosen), expected[..., 0])
