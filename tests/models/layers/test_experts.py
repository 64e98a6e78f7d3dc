"""Tokens grouped by expert, against each token's own product in NumPy."""

import numpy as np
import pytest

import lumora as lm
from lumora.graph import check_indices, walk
from lumora.models.layers.experts import apply_experts

COUNT, TOP_K, MAX_TOKENS = 5, 2, 40
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((COUNT, 32, 8), np.float32)
TOKENS = lm.Dim("tokens", max=MAX_TOKENS, buckets=())
DYNAMIC = {"x": {0: TOKENS}, "chosen": {0: TOKENS}}


def layer(x, chosen):
    return apply_experts(lambda rows, i: rows @ lm.asarray(WEIGHTS)[i].mT, x, chosen, COUNT)


def routings(tokens):
    pairs = tokens * TOP_K
    yield RANDOM.integers(0, COUNT, pairs)
    yield np.zeros(pairs)
    yield np.full(pairs, COUNT - 1)
    # All experts but one have a single pair, which needs the most padding.
    yield np.minimum(np.arange(pairs), COUNT - 1)


@pytest.mark.parametrize("rows", [1, TOP_K])
def test_no_routing_drops_a_token(rows):
    compiled = lm.compile(layer, dynamic=DYNAMIC, device="reference")
    for tokens in range(1, MAX_TOKENS + 1):
        x = RANDOM.standard_normal((tokens, rows, 8), np.float32)
        for routing in routings(tokens):
            chosen = routing.astype(np.int32).reshape(tokens, TOP_K)
            expected = (WEIGHTS[chosen] @ x[..., None].astype(np.float64))[..., 0]
            np.testing.assert_allclose(compiled(x, chosen), expected, atol=1e-5)


def test_a_token_that_is_not_finite_spoils_no_other():
    x, chosen = np.ones((20, 1, 8), np.float32), RANDOM.integers(0, COUNT, (20, TOP_K))
    x[0] = np.nan  # The rows of padding repeat this one.
    y = np.asarray(lm.compile(layer, device="reference")(x, chosen))
    assert np.isnan(y[0]).all() and np.isfinite(y[1:]).all()


@pytest.mark.parametrize(("tokens", "most_matrices"), [(1, 8), (4, 32), (256, 400)])
def test_how_many_matrices_are_read(tokens, most_matrices):
    """Each token chooses 8 of 64 experts, so a matrix for each pair would be `8 * tokens`."""
    seen = []

    def count(x, chosen):
        def expert(rows, index):
            return rows + lm.asarray(np.arange(64, dtype=np.float32))[index]

        y = apply_experts(expert, x, chosen, 64)
        gathers = (x for x in walk([y.node]) if x.op == "gather" and x.inputs[0].op == "weight")
        seen.extend(np.prod(x.shape) for x in gathers)
        return y

    lm.compile(count, device="reference")(
        np.ones((tokens, 1, 4), "f4"), np.zeros((tokens, 8), "i4")
    )
    assert seen and max(seen) <= most_matrices


def test_no_index_is_checked_at_run_time():
    """A check would hold back every write to the KV cache."""
    checks = []

    def checked(x, chosen):
        y = layer(x, chosen)
        checks.append(check_indices([y.node]).in_range)
        return y

    x, chosen = np.ones((20, 1, 8), np.float32), np.zeros((20, TOP_K), np.int32)
    lm.compile(checked, dynamic=DYNAMIC, device="reference")(x, chosen)
    assert checks == [None]
