"""Each mistake names the operation, the values and the user's line."""

import pytest

import lumora as lm
from lumora.errors import BoundsError, DTypeError, ShapeError
from lumora.graph import trace

MISTAKES = [
    (lambda x: x @ x, ShapeError, "matmul: cannot contract (2, 3) with (2, 3): 3 != 2"),
    (lambda x: x @ 2, ShapeError, "matmul: cannot contract (2, 3) with ()"),
    (lambda x: x - x.T, ShapeError, "subtract: cannot broadcast (2, 3) with (3, 2)"),
    (lambda x: lm.where(x.T > 0, x, 0), ShapeError, "where: cannot broadcast (3, 2) with (2, 3)"),
    (lambda x: x.reshape(4, -1), ShapeError, "reshape: cannot make (2, 3) into (4, -1)"),
    (lambda x: x.reshape(-2, -3), ShapeError, "reshape: the shape (-2, -3) has a negative size"),
    (lambda x: x.sum(axis=2), ShapeError, "sum: there is no axis 2 in 2 dimensions"),
    (lambda x: x.sum(axis=(1, -1)), ShapeError, "sum: the axes (1, -1) repeat"),
    (lambda x: x[:0].max(), ShapeError, "max: axis 0 of (0, 3) is empty"),
    (lambda x: lm.squeeze(x, 0), ShapeError, "squeeze: axis 0 of (2, 3) is not of size 1"),
    (lambda x: lm.concat([x, x.T]), ShapeError, "concat: cannot join [(2, 3), (3, 2)]"),
    (lambda x: lm.stack([x, x[0]]), ShapeError, "stack: the shapes [(2, 3), (3,)] differ"),
    (lambda x: lm.pad(x, -1), ShapeError, "pad: the width -1 is negative"),
    (lambda x: lm.sliding_window(x, 4), ShapeError, "window: 4 elements do not fit"),
    (lambda x: x.at[0].set(x), ShapeError, "at.set: cannot put values of shape (2, 3) into (3,)"),
    (lambda x: x[::0], ShapeError, "slice: the step is zero"),
    (lambda x: x[-3], BoundsError, "index: -3 is outside an axis of size 2"),
    (lambda x: x[0, 0, 0], BoundsError, "index: 3 indices for the shape (2, 3)"),
    (lambda x: lm.take(x, x > 0), DTypeError, "take: needs integers, not bool"),
    (lambda x: x[x.astype(int)[0, 0] :], DTypeError, "slice: a tensor cannot be a bound"),
    (lambda x: x & x, DTypeError, "bitwise_and: cannot take float32"),
    (lambda x: x + "1", DTypeError, "add: cannot take a str"),
    (lambda x: x.astype("complex64"), DTypeError, "astype: 'complex64' is not a supported"),
    (lambda x: x.astype(lm.uint8) + 256, DTypeError, "add: 256 does not fit in uint8"),
    (lambda x: x.astype(lm.int8) ** -1, DTypeError, "pow: cannot raise int8 to -1"),
    (lambda x: x.astype(lm.int8) << -1, DTypeError, "bitwise_left_shift: cannot shift by -1"),
    (lambda x: x.astype(lm.int8).at[0].add(0.5), DTypeError, "at.add: cannot add float32 to int8"),
    (lambda x: lm.bitcast(x, lm.int8), DTypeError, "bitcast: cannot read float32 as int8"),
    (lambda x: lm.arange(0, 4, 0), DTypeError, "arange: cannot go from 0 to 4 in steps of 0"),
    (lambda x: lm.nonzero(x[0, 0]), ShapeError, "nonzero: needs at least one axis"),
    (lambda x: lm.read_size(x.astype(int)), ShapeError, "read_size: needs one integer"),
    (lambda x: lm.cumulative_sum(x), ShapeError, "cumulative_sum: needs an axis for the shape"),
    (lambda x: lm.top_k(x, 4), ShapeError, "top_k: cannot take 4 of 3 elements"),
    (lambda x: lm.searchsorted(x, x.T), ShapeError, "searchsorted: cannot look for the shape"),
    (lambda x: lm.einsum("ij,jk", x, x), ShapeError, "einsum: cannot contract (2, 3) with (2, 3)"),
    (lambda x: lm.einsum("ijk", x), ShapeError, "einsum: 'ijk' does not label 2 dimensions"),
    (lambda x: lm.einsum("ij->k", x), ShapeError, "einsum: the result of 'ij->k' repeats a label"),
    (lambda x: lm.tensordot(x, x, axes=1), ShapeError, "tensordot: cannot contract the axes"),
    (lambda x: lm.pad(x, 1, mode="mean"), DTypeError, "pad: the mode 'mean' is none of"),
    (lambda x: lm.pad(x[:0], 1, mode="edge"), ShapeError, "pad: axis 0 of (0, 3) has no element"),
    (lambda x: lm.repeat(x, [1, 2], axis=1), ShapeError, "repeat: cannot repeat 3 elements"),
    (lambda x: lm.zeros(1, device="tpu"), ShapeError, "zeros: cannot put a tensor on 'tpu'"),
    (lambda x: lm.asarray(x, dtype=int, copy=False), ShapeError, "asarray: cannot make int64"),
    (lambda x: lm.iinfo(x), DTypeError, "iinfo: cannot take float32"),
    (lambda x: x.__setitem__(0, 1), DTypeError, "a tensor cannot be changed: use x = x.at"),
    (lambda x: lm.asarray([[1], [2, 3]]), DTypeError, "asarray: cannot make an array"),
]


@pytest.mark.parametrize("run", [lambda function, x: function(x), trace], ids=["eager", "traced"])
@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(run, mistake, error, message):
    with pytest.raises(error) as raised:
        run(mistake, lm.ones((2, 3)))
    assert str(raised.value).startswith(message)
    assert str(raised.value).endswith(f"(test_errors.py:{mistake.__code__.co_firstlineno})")
