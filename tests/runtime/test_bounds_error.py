"""The error for a bad index says where the program indexes, and how long those axes are."""

import numpy as np
import pytest

import lumora as lm
from lumora import nn

LINE = r"test_bounds_error\.py:\d+"


@pytest.mark.parametrize("label", [10, -1])
def test_a_bad_class_label_is_explained(label):
    loss = lm.compile(lambda logits, labels: nn.cross_entropy(logits, labels))
    message = rf"an index is outside its axis at {LINE} \(axis size 10\)\. .* a class label"
    with pytest.raises(IndexError, match=message):
        loss(np.zeros((2, 10), np.float32), np.array([3, label]))


def test_each_line_has_the_sizes_of_this_call():
    def lookup(rows, table, i):
        row = rows[i]
        return row + table[i, i]

    compiled = lm.compile(lookup, dynamic={"rows": {0: lm.Dim("n", 16)}})
    message = rf"at one of {LINE} \(axis size 5\), {LINE} \(axis size 7 or 9\)\. "
    with pytest.raises(IndexError, match=message):
        compiled(np.zeros(5), np.zeros((9, 7)), np.array(6))
