"""The graph IR, and the public interface for writing transformations of it.

A traced function is a `Graph` of `Node`s (node.py), built by the constructors in primitives.py.
tracing.py records one, interpreter.py defines what it means, and rewriting.py transforms it.
Sizes and indices are the symbolic integers of index.py.
"""

from lumora.graph import primitives, trees
from lumora.graph.data_sizes import (
    MAX_DATA_SIZE,
    are_equal,
    depends_on_data,
    greatest,
    values_read_as_sizes,
)
from lumora.graph.device_array import DeviceArray, to_memory
from lumora.graph.dtypes import raw_bytes
from lumora.graph.equal_axes import equal_sizes
from lumora.graph.index import concrete, high, least, low
from lumora.graph.index_checks import check_indices
from lumora.graph.index_errors import bounds_error
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, Node, SourceLine, make, walk
from lumora.graph.recording import require
from lumora.graph.resizing import resize
from lumora.graph.rewriting import rebuild, rewrite, rewrite_graph
from lumora.graph.stages import uses_data_sizes
from lumora.graph.state_rollback import scatters_into
from lumora.graph.tracing import ending_early, trace

__all__ = ["Graph", "Node", "interpret", "make", "primitives", "trace", "trees", "walk"]
__all__ += ["SourceLine", "rebuild", "resize", "rewrite", "rewrite_graph"]
__all__ += ["bounds_error", "check_indices", "concrete", "least", "require", "scatters_into"]
__all__ += ["ending_early", "greatest", "high", "low"]
__all__ += ["MAX_DATA_SIZE", "are_equal", "depends_on_data", "equal_sizes"]
__all__ += ["uses_data_sizes", "values_read_as_sizes"]
__all__ += ["DeviceArray", "raw_bytes", "to_memory"]
