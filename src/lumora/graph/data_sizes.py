"""Sizes that the program computes, such as a count of non-zeros.

Such a size is a symbolic variable, so the graph stays static. `Graph.data_sizes` says which node
gives its value, and `stages.py` splits the graph there.

Tracing cannot know that two of them are equal. Where an operation needs that, it is assumed, and
checked in each call.
"""

from contextlib import suppress

from lumora.errors import DataSizeError
from lumora.graph import recording
from lumora.graph.index import DataAffine, Index, Var, high, least, low
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, Node, user_line, walk

MAX_DATA_SIZE = 2**31 - 1


class DataSize(Var):
    """A size from 0 to `high` whose value a node gives."""

    __slots__ = ()
    depends_on_data = True

    def __init__(self, number: int, limit: int) -> None:
        super().__init__(f"data_size{number}", 0, limit, f"?{number}[0:{limit}]")

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return DataSize, (int(self.name.removeprefix("data_size")), self.high)


def depends_on_data(*sizes: Index) -> bool:
    return any(isinstance(size, DataAffine) for size in sizes)


def read_size(value: Node, limit: int = MAX_DATA_SIZE) -> Index:
    """The int64 scalar `value` as a size. It is a plain integer if it is known already."""
    recorded = recording.current.get()
    leaves = [x for x in walk([value]) if x.op in ("input", "state")]
    if recorded is None or not leaves:
        with suppress(KeyError):  # The interpreter raises this at a symbolic size.
            return checked_size(int(interpret([value], {}, {})[0]), limit, user_line())
    assert recorded is not None
    if any(x.op == "input" and x not in recorded.inputs for x in leaves):
        problem = "a size cannot depend on the data of one step of a scan, or one example of a vmap"
        raise DataSizeError(f"{problem}: keep the full size, and mask it ({user_line()})")
    if limit == 0:
        return 0
    if value not in recorded.data_sizes:
        recorded.data_sizes[value] = DataSize(len(recorded.data_sizes), limit)
    return recorded.data_sizes[value].index


def values_read_as_sizes() -> list[Node]:
    """The nodes that the trace in progress has read as sizes."""
    return [*(recording.current.get() or recording.Recording()).data_sizes]


def checked_size(value: int, limit: int, line: str) -> int:
    if not 0 <= value <= limit:
        problem = f"a size that depends on the data is {value:,}, outside 0 to {limit:,}"
        raise DataSizeError(f"{problem} ({line})")
    return value


def refuse_data_sizes(graph: Graph, target: str) -> None:
    """Raise if a size depends on data. It is for a `target` that cannot compile at run time."""
    for _, node in graph.data_sizes:
        problem = f"{target} cannot hold a size that depends on the data ({node.line})"
        raise DataSizeError(f"{problem}: use a .lumora file, or keep the full size and mask it")


def are_equal(a: Index, b: Index, message: str = "") -> bool:
    """Whether two sizes are equal. If the data decides that, each call checks that they are."""
    if a == b:
        return True
    if not depends_on_data(a - b) or low(a - b) > 0 or high(a - b) < 0:
        return False
    for margin in (a - b, b - a):
        recording.require(margin, message or f"the sizes {a} and {b} differ")
    return True


def simpler(a: Index, b: Index) -> Index:
    """Of two equal sizes, the one that is known earlier in a call."""
    return b if depends_on_data(a) and not depends_on_data(b) else a


def greatest(a: Index, b: Index) -> Index:
    return -least(-a, -b)
