"""Which indices are proven to be in range, and the check of the others."""

import numpy as np
import pytest

import lumora as lm
from lumora.graph import check_indices, interpret, trace, walk
from lumora.graph.integer_ranges import integer_ranges
from lumora.graph.state_rollback import guard_state_updates

EVERY_BYTE = np.arange(-128, 128, dtype=np.int8)
TABLE = np.arange(16.0)
PROVEN = [
    lambda i: i & 15,
    lambda i: i % 16,
    lambda i: i // 8,
    lambda i: lm.clip(i, -16, 15),
    lambda i: lm.minimum(lm.maximum(i, 0), 15),
    lambda i: (i < 0).astype(lm.int32) * 15,
    lambda i: lm.sum((i & 3).reshape(-1, 4), axis=1),
    lambda i: lm.max(lm.where(i > 5, lm.arange(256) // 16, 0)),
    lambda i: lm.arange(16)[i & 7] * -1 - 1,
    lambda i: lm.zeros(4, dtype=lm.int8).at[i & 3].set(i % 7),
]
UNPROVEN = [
    lambda i: i,
    lambda i: i & -2,
    lambda i: i % 17,
    lambda i: i % (i & 3) + 16,
    lambda i: i // 7,
    lambda i: lm.clip(i, -17, 15),
    lambda i: lm.minimum(i, 15),
    lambda i: (i & 15) * 16 // 16 - 9,  # The product wraps.
    lambda i: (i % 4 - 1).astype(lm.uint8),
    lambda i: lm.sum((i & 3).reshape(-1, 16), axis=1),
    lambda i: lm.pad(i & 3, 1, constant_values=16),
    lambda i: lm.zeros(4, dtype=lm.int8).at[i & 3].add(i % 2),
    lambda i: (i * 0.5).astype(lm.int32),
]


@pytest.mark.parametrize("index", PROVEN + UNPROVEN)
def test_ranges_hold_and_only_a_safe_index_goes_unchecked(index):
    graph = trace(lambda i: (lm.asarray(TABLE)[index(i)], index(i)), EVERY_BYTE)
    given = {graph.inputs[0]: EVERY_BYTE}
    ranges = integer_ranges(walk(graph.outputs[1:]), {})
    for (low, high), values in zip(ranges.values(), interpret([*ranges], given, {}), strict=True):
        assert low <= values.min() <= values.max() <= high
    in_range = check_indices(graph.outputs).in_range
    assert (in_range is None) == (index in PROVEN)
    assert in_range is None or not interpret([in_range], given, {})[0]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint8, np.uint64])
def test_the_check_agrees_with_numpy_at_both_ends(dtype):
    graph = trace(lambda i: lm.asarray(TABLE)[i], np.zeros(2, dtype))
    in_range, limits = check_indices(graph.outputs).in_range, np.iinfo(dtype)
    for index in (x for x in (limits.min, -17, -16, 15, 16, limits.max) if x >= limits.min):
        (found,) = interpret([in_range], {graph.inputs[0]: np.array([0, index], dtype)}, {})
        assert found == (-16 <= index < 16)


def test_a_graph_that_cannot_fail_half_way_is_left_alone():
    state = lm.State(TABLE)

    def proven(i):
        state.value = state.value.at[i & 7].set(1.0)

    for function in (proven, lambda i: state.value[i]):
        graph = trace(function, EVERY_BYTE)
        assert guard_state_updates(graph) is graph
