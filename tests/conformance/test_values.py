"""Values and indices that other compilers and runtimes have been known to get wrong."""

import numpy as np
import pytest
from support.cases import Case, assert_matches, check_compiled, check_eagerly, name_of

import lumora as lm

inf, nan = np.inf, np.nan


def floats(*values):
    return np.array(values, np.float32)


def at_once(*functions):
    """Each function of the element in its own position, in one kernel."""
    return lambda x: lm.stack([function(x[i]) for i, function in enumerate(functions)])


SEVENS, PRIME = np.array([-7, 7]), np.arange(13, dtype=np.float32)
PAIRS, PICKS = floats([1, nan], [nan, 4.6], [2, 2]), np.array([-1, 0, -1, 12])
CASES = [
    Case("pow", lm.pow, (floats(-2, 0), floats(3, 0)), floats(-8, 1)),
    Case("fixed powers", at_once(lambda x: x**3, lambda x: x**0), (floats(-2, 0),), floats(-8, 1)),
    Case(
        "saturation",
        at_once(lm.tanh, lm.tanh, lm.sigmoid, lm.sigmoid, lm.softplus, lm.softplus),
        (floats(50, -50, 89, -200, 200, -200),),
        floats(1, -1, 1, 0, 200, 0),
    ),
    Case("small", at_once(lm.log1p, lm.sinh), (floats(1e-9, 1e-6),), floats(1e-9, 1e-6), ulps=1),
    Case("large angle", lm.cos, (floats(8000),), floats(np.cos(8000.0)), ulps=8, scale=1),
    Case("tiny constant", lambda x: x / (abs(x) + 1e-10), (floats(0, 1e-10),), floats(0, 0.5)),
    Case("max", lambda x: x.max(axis=1), (PAIRS,), floats(nan, nan, 2)),
    Case("argmax", lambda x: lm.argmax(x, axis=1), (PAIRS,), np.array([1, 0, 0])),
    Case("beside inf", lambda x: x[[0]], (floats(1, inf),), floats(1)),
    Case("where", lm.where, (np.array([False]), floats(nan), floats(1)), floats(1)),
    Case("floors", lambda x: lm.concat([x // 2, x % 2]), (SEVENS,), np.array([-4, 3, 1, 1])),
    Case("by zero", lambda x, y: x // y + x % y + x // 0, (SEVENS, 0 * SEVENS), 0 * SEVENS),
    Case("widened", lambda x: x.astype(lm.int64) < 0, (SEVENS.astype("i1"),), SEVENS < 0),
    Case("counted from below 0", lambda: lm.arange(-1, 1) < 0, (), SEVENS < 0),
    Case("true division", lambda: lm.arange(4) / 2, (), floats(0, 0.5, 1, 1.5)),
    Case("int64", lambda: lm.arange(4) * 10**9, (), np.arange(4) * 10**9),
    Case(
        "a huge view",
        lambda x: lm.broadcast_to(x, (2**32, 2))[2**31 :: 2**30, 1],
        (SEVENS,),
        np.array([7, 7]),
    ),
    Case("halves", lm.sum, (np.ones(20000, np.float16),), np.float16(20000)),
    Case("long", lm.sum, (np.full(3_000_000, 0.125 + 2**-20, "f"),), np.float32(375002.86), 8),
    Case("empty", lm.matmul, (np.ones((4, 0), "f"), np.ones((0, 4), "f")), np.zeros((4, 4), "f")),
    Case("rank 0", lambda x: x.sum() * x, (np.array(3, "f"),), np.float32(9)),
    Case("one and prime", lambda x: x[None] @ x[:, None], (PRIME,), floats([650])),
    Case("gather", lambda x, i: x[i], (PRIME, PICKS), floats(12, 0, 12, 12)),
    Case("repeats add", lambda x, i: x.at[i].add(1), (PRIME, PICKS), floats(1, *range(1, 12), 15)),
    Case(
        "the last wins",
        lambda x, i: x.at[i].set(x[:4]),
        (PRIME, PICKS),
        floats(1, *range(1, 12), 3),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


@pytest.mark.everywhere
def test_compiled(device):
    check_compiled(CASES, device)


def test_an_index_out_of_range_is_an_error(device):
    def access(x, read, written):
        return x[read], x.at[written].set(0)

    good = np.array([0, 1])
    for function in (lm.compile(access, device=device), lambda x, *i: access(lm.asarray(x), *i)):
        for bad in (np.array([0, 13]), np.array([-14, 0]), np.array([2**40, 0])):
            for indices in ((bad, good), (good, bad)):
                with pytest.raises(IndexError):
                    function(PRIME, *indices)


# The emulator would copy all 2 GiB.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offsets_beyond_32_bits(device):
    # Pages of zeros that nothing touches take no memory.
    x = np.zeros((2**16 + 1, 2**15), np.uint8)
    x[-1, -3:] = 5, 6, 7

    def ends(x, row, flat):
        return x[:: 2**12, -1], x[row, -3:], x.reshape(-1)[flat]

    found = lm.compile(ends, device=device)(x, np.array(2**16, np.int32), np.array([x.size - 2]))
    for pair in zip(found, ends(x, 2**16, [x.size - 2]), strict=True):
        assert_matches(*pair)
