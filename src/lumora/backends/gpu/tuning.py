"""The tuning constants behind a GPU's preferences (`policy.py`). None can make a result wrong.

The cost model's estimates of time are at the top of `features.py`.
"""

from lumora.backends.gpu.hardware import THREADS
from lumora.compiler.tuning import Tuning

SHARED = Tuning(
    stores_halos=False,
    crosses_sums=False,
    compares_kernels=False,
    operations_per_wait=500,
    products_per_element=48,
    products_per_kernel=5e7,  # About two microseconds.
    split_k_terms=(32, 64, 128, 256, 1024, 4096, 65536),  # More workers want shorter parts.
    small_reduction_elements=8192,  # A wait for another kernel takes as long as reducing this many.
)


# Tiles and blocks.
SIZES = tuple(1 << n for n in range(15))  # Powers of two divide evenly among threads.
MIN_TILE_POINTS = 4 * THREADS  # With fewer, a thread does not have even one vector.
MAX_TILE_POINTS = 64 * THREADS  # With more, a thread's share no longer fits in its registers.
MAJOR_WORK_DIVISOR = 8  # A reduction with an eighth of the work is too much for tiles to repeat.
MIN_MATMUL_SIDE = 16  # A shorter axis shares too little to treat the stage as a matrix product.
LARGE_TILE, SMALL_TILE = 128, 64  # A matrix product's sides.
MIN_LARGE_TILE_SHARE = 0.5  # Large tiles pay once they keep this share of the device busy.
MATMUL_BLOCK_SIZE = 32  # The depth of float32 operands at which several blocks fit in the pipeline.
NESTED_BLOCK_SIZE = 128  # The block of a reduction over inner results, like attention's scores.
FEW_INNER_RESULTS = 32  # With fewer per term, as in decoding, a block has a term per thread.
MAX_CHAINED_DEPTH = 256  # An inner product this shallow, as over a head, is one block.


# Threads.
MATMUL_THREADS = 16  # Along each side of a tile: a square shares the most loads.
MATMUL_FLOAT_LANES, MATMUL_INTEGER_LANES = 4, 16  # Of each operand: four registers either way.
MATMUL_UNROLLS, VECTOR_MATMUL_UNROLLS = (4, 8), (1, 2)  # Vectors along the depth already unroll it.
MIN_REDUCTION_THREADS = 4  # Their 16-byte vectors fill whole sectors of memory.
LOADS_IN_FLIGHT = 8  # The vectors that a thread requests before it needs the first.
MAX_UNROLLED_TERMS = 128  # The assembler computes terms ahead of their sum, until registers spill.
UNROLL_FACTORS = (1, 2, 4, 8, 16)  # For reductions other than matrix products.
MAX_RESULTS_BEFORE_STORING = 32  # With more, and as many loads, a thread runs out of registers.
MAX_MMA_PADDING = 2  # Several warps on a tile pay only if over half of its rows are real.
MMA_ROW_READS = 2  # A fragment of rows is twice the size of one of columns.
MAX_OPERATIONS_TO_UNMASK = 16  # Duplicating a longer stage costs registers, and gains less.
MIN_MMA_DEPTH = 8  # A shallower product would be mostly padding on tensor cores.

# A producer warp.
MIN_STREAMED_BYTES = 1024  # Per multiprocessor. A smaller weight would stay in L2 anyway.
MIN_STREAMED_SHARE = 0.75  # A stage should read most of the box that is copied for it.
MAX_TRANSFER_BYTES = 64 << 10  # The ring then holds three, of which two may be on their way.

# Memory.
STAGED_OPERANDS = 3  # Shared memory should have room for this many copies as large as any one.
PIPELINE_DEPTHS = (4, 3, 2, 6, 1)  # Blocks in flight: four hide the latency of device memory.
BLOCKS_PER_MULTIPROCESSOR = 2  # One computes while the other waits. Each has scratch memory.
MAX_SHARING_REGISTERS = 56  # With more per thread, a block needs a multiprocessor to itself.
ADDRESS_REGISTERS = 4  # For a point's own 64-bit address and bounds test.
GATHER_REGISTERS = 28  # For the indices and addresses of a copy, in the blocks that are ahead.
FRAGMENT_REGISTERS = 28  # For the operands of tensor cores that cannot read shared memory.
MAX_OPERAND_REGISTERS = 96  # Beyond this the device's compiler stops hoisting loads.
OPERAND_OVERHEAD = 1.25  # Operands need temporaries too.
