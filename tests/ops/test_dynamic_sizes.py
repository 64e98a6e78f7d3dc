"""Symbolic sizes as operands, shapes and bounds: one trace must serve every size."""

import numpy as np
import pytest
from support.cases import assert_matches, sample

import lumora as lm

TABLE = sample((12, 3), lm.int8).astype(np.float32)
DYNAMIC = {"x": {0: lm.Dim("T", 8, buckets=())}, "end": lm.Dim("L", 12, buckets=())}


def formulas(xp, x, end):
    rows, table = x.shape[0], xp.asarray(TABLE)
    return [
        *(table[:end], table[end - rows : end], table[-rows:], table[end - 1]),
        *(x[-1:], x[rows - 1], x[1:], x[::-1], x[::2], x[:100]),
        xp.arange(end - rows, end)[:, None] >= xp.arange(end),
        xp.arange(end, 0, -2),
        x * rows - end,
        xp.reshape(x, (3, -1)),
        xp.concat([x, table[:end], x]),
        xp.repeat(x, 2, axis=0),
        xp.tril(xp.ones((rows, end), dtype=xp.int8), k=end - rows),
        xp.pad(x, ((end, 0), (0, 1))),
        xp.argmax(x, axis=0),
        xp.mean(x, axis=0),
        xp.var(x, axis=0),
    ]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_one_trace_serves_every_size(device):
    traces = []

    def function(x, end):
        traces.append(end)
        return formulas(lm, x, end), lm.asarray(TABLE).at[end - x.shape[0] : end].set(x)

    compiled = lm.compile(function, device=device, search=0, dynamic=DYNAMIC)
    for rows, end in [(1, 1), (1, 12), (2, 2), (5, 7), (8, 12)]:
        x = sample((rows, 3), lm.int8, seed=end).astype(np.float32)
        results, updated = compiled(x, end)
        for number, pair in enumerate(zip(results, formulas(np, x, end), strict=True)):
            assert_matches(*pair, ulps=4, name=f"formula {number} at {rows, end}")
        assert_matches(updated, np.concatenate([TABLE[: end - rows], x, TABLE[end:]]))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, end: lm.asarray(TABLE)[end - x.shape[0] : end], "slice: the bound"),
        (lambda x, end: x[:6], "slice: the bound 6"),
        (lambda x, end: x[5], "index: 5 is outside"),
        (lambda x, end: lm.arange(x.shape[0], end), "arange: the range"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_at_the_call(function, message):
    compiled = lm.compile(function, device="reference", dynamic=DYNAMIC)
    compiled(TABLE[:6], 9)
    with pytest.raises(ValueError, match=f"{message}.*test_dynamic_sizes.py"):
        compiled(TABLE[:5], 3)


def test_a_size_has_no_value_while_tracing():
    with pytest.raises(TypeError, match="no value yet"):
        lm.compile(lambda x, end: int(lm.asarray(end)), dynamic=DYNAMIC)(TABLE[:2], 3)
