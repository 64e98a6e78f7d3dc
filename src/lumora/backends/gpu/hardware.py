"""What lowering needs to know about a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from lumora.graph.dtypes import DType

THREADS = 256  # In every block, so that one launch can run any kernel.
WARP = 32
WARPS = THREADS // WARP
VECTOR_BYTES = 16
RESERVED_BYTES = 8192  # Of each block's shared memory, for walking the plan.
LINE_BYTES = 128  # A cache line, and a row across the banks of shared memory.


class Mma(NamedTuple):
    """A tensor-core instruction: a float32 tile gains the product of two narrow ones.

    `warps` work together, on 16 rows each, and the product is 16 deep. With one, both operands are
    in registers; a group reads the right one, and perhaps the left, from swizzled shared memory.

    With `row_digits`, which say where a warp has the rows of 16 x 16 totals, each thread loads a
    `fragment` of that many elements along the depth of either operand.
    """

    name: str
    operands: tuple[DType, ...]
    warps: int
    most_columns: int
    row_digits: tuple[tuple[int, int], ...] = ()
    fragment: int = 0


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int  # The most for one block's tiles.
    mmas: tuple[Mma, ...] = ()  # The best first.
    warp: int = WARP  # The threads that can exchange values without memory.
    copies_ahead: bool = True  # From its memory to a block's, while the threads go on.
    has_doubles: bool = True

    def room(self, resident: int) -> int:
        """Shared memory for each of that many blocks, less what launch and driver keep."""
        return (self.shared_bytes - (RESERVED_BYTES + 1024) * (resident - 1)) // resident
