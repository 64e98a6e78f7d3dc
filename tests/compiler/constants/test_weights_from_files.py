"""A weight that is derived from a mapped file is packed into the cache, like one that is not."""

import numpy as np

import lumora as lm
from lumora.compiler.constants import derived
from lumora.storage import map_file


def test_a_warm_start_does_not_read_a_scaled_weight_again(tmp_path, normal, monkeypatch):
    x, weight, scale = normal(3, 7), normal(7, 5), normal(5)
    (tmp_path / "weight").write_bytes(weight.tobytes())
    mapped = map_file(tmp_path / "weight").view(np.float32).reshape(7, 5)

    def check(scale):
        result = lm.compile(lambda x: x @ mapped * scale)(x)
        np.testing.assert_allclose(result, x @ weight * scale, rtol=1e-5, atol=1e-5)

    check(scale)
    check(scale + 1)  # The same file and the same graph, but another weight.
    monkeypatch.setattr(derived, "interpret", None)
    check(scale)
