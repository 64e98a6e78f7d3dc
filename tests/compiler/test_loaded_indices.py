"""An index that is loaded from data belongs to one program's buffers."""

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.graph import dtypes
from lumora.graph import index as ix


def test_sizes_of_one_name_and_other_bounds_do_not_share_an_index():
    buffers = [Buffer("in1", dtypes.int32, (ix.Var("tokens", 1, n).index,)) for n in (8, 4096)]
    indices = [ex.LoadedIndex(ex.load(Access(x, (0,))), 100).index for x in buffers]
    assert [ex.loaded_values((x,))[0].attr.buffer for x in indices] == buffers
