"""The facts about a GPU that decide what is legal on it."""

from dataclasses import dataclass
from typing import NamedTuple

from lumora.graph.dtypes import DType

THREADS = 256  # In every thread block, so that one launch can run any kernel.
WARP = 32  # The threads in one of NVIDIA's warps.
WARPS = THREADS // WARP
VECTOR_BYTES = 16  # The widest load or store of one thread.
MAX_VALUES_PER_THREAD = 128  # Of one buffer in registers: half of the 255 that a thread can have.
RESERVED_BYTES = 8192  # Of each block's shared memory, for the megakernel's copy of the plan.
DRIVER_BYTES = 1024  # Of each block's shared memory, kept by the driver.
LINE_BYTES = 128  # A cache line, and a row across the banks of shared memory.


class Mma(NamedTuple):
    """A tensor-core instruction, which adds the product of two narrow tiles to a float32 one.

    `warps` work together, on 16 rows each, and the product is 16 deep. A single warp has both
    operands in registers. A group reads the right one, and perhaps the left, from swizzled shared
    memory.

    AMD's instructions have `row_digits`, which say which threads hold which rows of 16 x 16 totals.
    There each thread loads its own `fragment`: that many elements along the depth of each operand.
    """

    name: str
    operands: tuple[DType, ...]
    warps: int
    max_columns: int
    row_digits: tuple[tuple[int, int], ...] = ()
    fragment: int = 0


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one block's tiles can have.
    mmas: tuple[Mma, ...] = ()  # The best first.
    warp: int = WARP  # The threads that can exchange values without going through memory.
    has_async_copies: bool = True  # Whether it can copy into shared memory asynchronously.
    has_doubles: bool = True

    def shared_bytes_each(self, blocks: int) -> int:
        """The shared memory for the tiles of each of that many blocks on one multiprocessor."""
        return (self.shared_bytes - (RESERVED_BYTES + DRIVER_BYTES) * (blocks - 1)) // blocks
