"""Which options a CPU's policy (`policy.py`) offers, and in which order.

The cost model and the search choose among them. None can make a result wrong.
"""

# Tiles.
TILE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096, 16384)
TILES_PER_WORKER = (1, 2, 4)  # Sizes that share an axis out evenly are on offer too.
MAX_UNROUNDED_PANELS = 2  # Rounding the shares of a shorter axis to panels would make them uneven.
MIN_TILE_POINTS = 16384  # This much work repays the cost of starting a tile.
MIN_TILE_PANELS = 4  # A tile that reads this many panels of a weight can stream them in parallel.
SMALL_OPERAND_BYTES = 4096  # An operand this small stays in L1, so tiles need not share it.
REUSE_TILE_SIZE = 96  # Rows that share a larger operand. Register tiles of 3, 4, 6 or 8 divide it.
LONG_TILE_SIZE = 256  # A second starting point on a dynamic axis, such as a prompt's tokens.
MAX_UNSPLIT_ROWS = 128  # Up to here, a second tile would be too short to be worth it.

TILE_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14, 16)  # Along one axis, for tiles of equal sizes.
MAX_UNEVEN_SHARE = 0.15  # The last tile may be short by this fraction of a static axis.

# The first guess at a tile's shape. These are rough figures for any recent core.
TILE_NANOSECONDS = 80.0  # To claim and start a tile.
OPERATION_NANOSECONDS = 0.055  # For one node of an expression on one vector. An FMA is three.
NEAR_BYTE_NANOSECONDS, FAR_BYTE_NANOSECONDS = 0.012, 0.03  # From L2, and from beyond.
RUN_START_ELEMENTS = 16  # Starting to read at a new place wastes about a cache line.
STRAGGLER_TILES = 0.1  # Even equally loaded workers finish this fraction of a tile apart.
TILE_L2_SHARE = 0.5  # The fraction of L2 for the data that a tile reuses.
KEPT_TERMS = 512  # The terms of a sum in a typical block, whose operands stay in the cache.

# Blocks of a reduced axis, in terms.
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 4096)
MIN_DIVISOR_SHARE = 0.5  # A block shrinks at most this far to divide its axis evenly.
NESTED_BLOCK_SIZE = 128  # A block of inner results, such as attention's scores, stays in the cache.
MATMUL_BLOCK_SIZE = 1024  # A block of each operand of a matrix product stays in the cache.
WEIGHT_L2_SHARE = 0.35  # Of L2 for one block of weights. The next is prefetched beside it.
MIN_MATMUL_SIDE = 17  # A tile with two axes this long is treated as a matrix product.

# The vector axis. Its costs are in instructions for each element.
VECTOR_AXES_OFFERED = 3  # The others are too rarely best to be worth a trial.
FOLD_COST = 6  # A horizontal reduction of one vector's lanes to a scalar.
REDUCED_AXIS_COST = 0.3  # It breaks ties in favour of a parallel axis, which needs no fold.
HOISTED_COPY_COST = 0.1  # A copy outside the block loop, relative to one in every block.

# Register tiles.
TILE_ROWS = (1, 2, 3, 4, 6, 8, 12)
ODD_TILE_ROWS = (5, 7)  # Only for a static number of rows, which they may fit better.
TILE_VECTORS = (1, 2, 3, 4, 6, 8)
FOLDED_LOADS = 32  # Per iteration, when lanes x lanes values reduce at once. More only adds code.
SHAPES_OFFERED = 6  # The others do too little arithmetic for each load.
INDEPENDENT_CHAINS = 8  # Two FMA ports with a latency of four cycles need this many accumulators.
MAX_SHORT_BODY = 12  # With more operations a body needs registers, and is not worth unrolling.
MAX_EPILOGUE_OPERATIONS = 12  # An epilogue's code is repeated for each accumulator.
HEAVY_REGISTER_DIVISOR = 4  # A body over MAX_SHORT_BODY leaves accumulators 1/4 of the registers.
ROW_OPERAND_REGISTERS = 2  # A single row keeps no vectors, and needs one for each factor.
LOAD_COST = 0.5  # A register tile's load, in multiplies. It partly overlaps with them.
DOT_REGISTERS = 3  # The masks and temporaries that dot instructions need.
INTERLEAVED_OPERATIONS = ("exp2", "log2", "sin", "holds")  # Polynomials, and masks of positions.
INTERLEAVED_VECTORS = (4, 3, 2)  # In a map with one of those, this many vectors overlap well.
UNROLL_FACTORS = (4, 2)  # Of a matrix product's reduced axis. More only grows the code.
MAX_WINDOW = 7  # A reduced axis this short, as a convolution's window is, is unrolled in full.
DOT_UNROLL = 4  # Dot instructions for each accumulator in one iteration, to hide the loop's branch.

# Memory.
L1_SHARE = 0.6  # The fraction of L1 that one operand can count on keeping.
MAX_STREAMED_USES = 8  # An operand with no more uses than this is limited by memory bandwidth.
MIN_SPREAD_TILES = 2  # With fewer register tiles along an axis, streams would not be distant.
PREFETCH_BYTES = (8192, 0, 2048)  # How far ahead a state, such as a KV cache, is prefetched.
WEIGHT_PREFETCH_BYTES = (4096, 0, 16384)  # The same for a streamed weight, over all its streams.
MIN_PACKED_USES = 12  # This many uses repay a copy of an operand in a better layout.
MAX_UNPACKED_OPERATIONS = 3  # An operand with more is always worth computing only once.
