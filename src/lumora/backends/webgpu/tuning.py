"""The WebGPU back end's tuning constants. None of them changes a result.

Tile sizes and costs are the same for all GPUs, and are in `backends/gpu`.
"""

# WebGPU does not report the number of multiprocessors, so a small GPU's is assumed.
MULTIPROCESSORS = 16
# A loop that is not unrolled keeps its registers in memory, which is slow. But drivers take too
# long to compile large shaders, so unrolling stops at about this many instructions.
MAX_UNROLLED_INSTRUCTIONS = 4000
# Roughly the instructions in one lane of an operation, where that is not 1, and in any other
# statement.
INSTRUCTIONS = {"load": 3, "exp2": 20, "log2": 40, "sin": 150, "mod": 40, "shuffle": 10, "splat": 0}
INSTRUCTIONS |= {"div": 25, "sqrt": 25}
STATEMENT_INSTRUCTIONS = 4
# Drivers are slow to create pipelines, and a search or a new bucket meets the same kernels again.
CACHED_PIPELINES = 512
