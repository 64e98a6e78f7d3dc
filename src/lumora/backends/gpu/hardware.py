"""The facts about a GPU that decide what is legal on it."""

from dataclasses import dataclass
from typing import NamedTuple

from lumora.graph.dtypes import DType

THREADS = 256  # Worker threads per block. It is fixed so that one launch can run any kernel.
WARP = 32  # The threads in one of NVIDIA's warps.
WARPS = THREADS // WARP
VECTOR_BYTES = 16  # The widest load or store of one thread.
MAX_VALUES_PER_THREAD = 128  # Of one buffer in registers: half of the 255 that a thread can have.
# The next four must agree with cuda/types.h and cuda/ring.h.
RESERVED_BYTES = 8192  # Of each block's shared memory, for the megakernel's copy of the plan.
PRODUCER_BYTES = 5 << 10  # Likewise, for a producer warp's copy and the ring's barriers.
UNBORROWED_BYTES = 16 << 10  # Local buffers beyond this size borrow from the producer's ring.
MAX_HELD_TRANSFERS = 12  # Twice as many, and a marker, must fit in the ring's 32 slots.
DRIVER_BYTES = 1024  # Of each block's shared memory, kept by the driver.
LINE_BYTES = 128  # A cache line, and a row across the banks of shared memory.
SWIZZLE_BYTES = 8 * LINE_BYTES  # The swizzle pattern repeats every eight lines.


class Mma(NamedTuple):
    """A tensor-core instruction, which adds the product of two narrow tiles to a float32 one.

    `warps` work together, on 16 rows each, and the product is 16 deep. A single warp has both
    operands in registers. A warpgroup reads the right one, and perhaps the left, from swizzled
    shared memory.

    AMD's instructions have `row_digits`, which say which threads hold which rows of 16 x 16 totals.
    There each thread loads its own `fragment`: that many elements along the depth of each operand.
    """

    name: str
    operands: tuple[DType, ...]
    warps: int
    max_columns: int
    row_digits: tuple[tuple[int, int], ...] = ()
    fragment: int = 0


class BulkCopy(NamedTuple):
    """An instruction with which one thread copies a whole operand into shared memory.

    A swizzled one copies a box of a tensor, in the layout that warpgroups read. An unswizzled one
    copies rows.
    """

    name: str
    is_swizzled: bool
    max_rows: int


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one block's tiles can have.
    mmas: tuple[Mma, ...] = ()  # The best first.
    warp: int = WARP  # The threads that can exchange values without going through memory.
    has_async_copies: bool = True  # Whether it can copy into shared memory asynchronously.
    has_doubles: bool = True
    has_fma: bool = True  # Whether a fused multiply-add is sure to be rounded only once.
    overlaps_kernels: bool = True  # Whether independent kernels run at the same time.
    block_sizes: tuple[int, ...] = (THREADS,)  # The threads that may work on a tile.
    bulk_copies: tuple[BulkCopy, ...] = ()  # With any, a block may have a producer warp.

    def shared_bytes_each(self, blocks: int) -> int:
        """The shared memory for one block's tiles, if `blocks` share a multiprocessor."""
        return (self.shared_bytes - (RESERVED_BYTES + DRIVER_BYTES) * (blocks - 1)) // blocks
