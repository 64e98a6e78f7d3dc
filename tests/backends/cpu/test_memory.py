import numpy as np
import pytest

from lumora.backends.cpu import memory, weights
from lumora.graph import primitives


@pytest.mark.parametrize("nbytes", [0, 1, 5000, memory.MIN_PAGED_BYTES, 3 << 20])
def test_memory_is_zero_and_aligned(nbytes):
    array = memory.zero_bytes(nbytes)
    alignment = memory.HUGE_PAGE_BYTES if nbytes >= memory.MIN_PAGED_BYTES else 64
    assert array.shape == (nbytes,) and not array.any()
    assert not nbytes or array.ctypes.data % alignment == 0


def test_weights_are_aligned_and_equal_large_ones_are_stored_once(monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_BYTES", 300_000)
    rng = np.random.default_rng(0)
    small, large, other = (rng.random(n, np.float32) for n in (7, 40_001, 30_000))
    arrays = [small, large, large.copy(), small + 1, other, large + 1]
    copies = weights.packed({primitives.weight(x): None for x in arrays})
    for node, copy in copies.items():
        np.testing.assert_array_equal(copy, node.attr.array)
        assert copy.ctypes.data % 64 == 0
    assert len({copy.ctypes.data for copy in copies.values()}) == len(arrays) - 1
