from itertools import product

import numpy as np
import pytest

from lumora.models.padded_batches import _CALL_TOKENS, batches_by_length


@pytest.mark.parametrize("seed", range(5))
def test_no_other_split_into_batches_is_cheaper(seed):
    lengths = np.random.default_rng(seed).integers(1, 90, 9)

    def cost(batches):
        return sum(len(rows) * lengths[rows].max() + _CALL_TOKENS for rows in batches)

    order, found = np.argsort(lengths), list(batches_by_length(lengths))
    splits = (np.split(order, 1 + np.flatnonzero(cuts)) for cuts in product([0, 1], repeat=8))
    assert cost(found) == min(map(cost, splits))
    assert sorted(np.concatenate(found)) == list(range(9))


def test_a_batch_has_at_most_64_rows():
    assert [len(rows) for rows in batches_by_length(np.full(150, 7))] == [64, 64, 22]
    assert list(batches_by_length(np.zeros(0, int))) == []
