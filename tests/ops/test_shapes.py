"""Creation, views and joins."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.cases import Case, check_compiled, check_eagerly, like_numpy, name_of, sample

import lumora as lm

X, Y = sample((2, 3, 5)), sample((2, 1, 5), seed=1)
HALF, TRUTHS = sample((3, 4), lm.float16), sample((3, 4), lm.bool)
EMPTY, ONE = np.zeros((2, 0, 5), "f"), np.array(3, "f")
TABLES = {
    "creation": [
        Case("zeros", lambda: lm.zeros((2, 3)), (), np.zeros((2, 3), "f")),
        Case("full", lambda: lm.full(3, 7), (), np.full(3, 7, np.int64)),
        like_numpy("ones", lambda xp: xp.ones((), dtype=xp.bool)),
        like_numpy("like", lambda xp, x: xp.zeros_like(x) + xp.ones_like(x), HALF),
        like_numpy("full_like", lambda xp, x: xp.full_like(x, 2.5, dtype=xp.int8), X),
        like_numpy("arange", lambda xp: xp.arange(9, -4, -3, dtype=xp.int16)),
        like_numpy("empty arange", lambda xp: xp.arange(3, 1)),
        Case("float arange", lambda: lm.arange(1, 2, 0.3), (), np.arange(1, 2, 0.3).astype("f")),
        like_numpy("tril", lambda xp, x: xp.tril(x * np.inf, k=1), X),
        like_numpy("triu", lambda xp, x: xp.triu(x, k=-1), TRUTHS),
    ],
    "views": [
        like_numpy("reshape", lambda xp, x: xp.reshape(x, (5, -1)), X),
        like_numpy("reshape method", lambda xp, x: x.T.reshape(-1, 2).reshape((30,)), X),
        like_numpy("reshape empty", lambda xp, x: x.reshape(-1, 5), EMPTY),
        like_numpy("permute", lambda xp, x: xp.permute_dims(x, (-1, 0, 1)).mT, X),
        like_numpy("transpose", lambda xp, x: x.transpose(1, 2, 0), X),
        like_numpy("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), X),
        like_numpy("expand", lambda xp, x: xp.expand_dims(xp.squeeze(x, 1), axis=(0, -1)), Y),
        like_numpy("broadcast", lambda xp, x: xp.broadcast_to(x, (3, 2, 4, 5)), Y),
        like_numpy("flip", lambda xp, x: xp.flip(xp.flip(x), axis=1), X),
        like_numpy("flip empty", lambda xp, x: xp.flip(x), EMPTY),
        like_numpy("repeat", lambda xp, x: xp.repeat(x, 3, axis=1), X),
        like_numpy("repeat flat", lambda xp, x: xp.repeat(x, 2), HALF),
        Case(
            "window",
            lambda x: lm.sliding_window(x.reshape(15, 2), 3, 0, step=4, dilation=2),
            (X,),
            sliding_window_view(X.reshape(15, 2), 5, 0)[::4, :, ::2],
        ),
    ],
    "joins": [
        like_numpy("pad", lambda xp, x: xp.pad(x, 1), HALF),
        like_numpy("pad pair", lambda xp, x: xp.pad(x, (0, 2), constant_values=-np.inf), X),
        like_numpy("pad empty", lambda xp, x: xp.pad(x, ((0, 0), (1, 2), (3, 0))), EMPTY),
        like_numpy("pad with a tensor", lambda xp, x, v: xp.pad(x, 1, constant_values=v), X, ONE),
        like_numpy("concat", lambda xp, *xs: xp.concat(xs, axis=1), X, EMPTY, Y, X),
        like_numpy("concat inf", lambda xp, x: xp.concat([x / 0, x]), X),
        like_numpy("concat promotes", lambda xp, *xs: xp.concat(xs, axis=None), HALF, TRUTHS),
        like_numpy("concat empties", lambda xp, x: xp.concat([x, x], axis=1), EMPTY),
        like_numpy("stack", lambda xp, x: xp.stack([x, ~x, x], axis=-1), TRUTHS),
        like_numpy("stack scalars", lambda xp, x: xp.stack([x, -x]), ONE),
    ],
}


@pytest.mark.parametrize("case", [c for table in TABLES.values() for c in table], ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


@pytest.mark.parametrize("table", TABLES)
def test_compiled(table, device):
    check_compiled(TABLES[table], device)
