"""Indices that are loaded from data, in the compiler's expressions."""

import numpy as np
from support.random_algebra import AlgebraProgram

import lumora as lm
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.graph import dtypes
from lumora.graph import index as ix


def test_sizes_of_one_name_and_other_bounds_do_not_share_an_index():
    buffers = [Buffer("in1", dtypes.int32, (ix.Var("tokens", 1, n).index,)) for n in (8, 4096)]
    indices = [ex.LoadedIndex(ex.load(Access(x, (0,))), 100).index for x in buffers]
    assert [ex.loaded_values((x,))[0].attr.buffer for x in indices] == buffers


def test_a_gather_from_joined_parts_takes_padded_indices():
    """Here a condition on positions lies inside an index, where no loop can be split by it."""

    def function(a, b, indices):
        return lm.concat([lm.ones_like(a), lm.full_like(b, 2)])[lm.pad(indices, (0, 3))]

    found = lm.compile(function)(np.ones(4), np.ones(5), np.array([8, 1, 4]))
    np.testing.assert_array_equal(found, [2, 1, 2, 1, 1, 1])


def test_a_gather_from_a_range_takes_a_matrix_of_indices():
    indices = np.array([[6, 8], [16, 18]])
    found = lm.compile(lambda i: lm.arange(25).reshape(5, 5).T.reshape(25)[i])(indices)
    np.testing.assert_array_equal(found, np.arange(25).reshape(5, 5).T.ravel()[indices])


def test_a_lookup_that_is_in_range_stays_so_under_a_padded_convolution():
    """The cost model would fuse this lookup into the convolution, if it were allowed to."""
    AlgebraProgram(915421).check("cpu")
