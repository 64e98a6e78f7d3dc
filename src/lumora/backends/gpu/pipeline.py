"""The passes from a region to a GPU's tile program, in order.

Besides the decisions that `compiler/choices.py` lists, a GPU's schedule has these:

    threads, resident         threads to a tile, and blocks to a multiprocessor
    producer warp, ping-pong  the warps' roles
    blockN depth              the depth of a pipeline of asynchronous copies
    tiles each, STAGE keeps   tiles to a block, and whether their common operand stays in registers
    OPERAND streamed          whether a producer copies that weight ahead
    STAGE operandN shared     whether an operand goes through shared memory
    STAGE instruction         a tensor-core instruction and its warps
    STAGE threads, unroll     how threads share a reduction
    BUFFER stored by row      whether an epilogue finishes each row before it loads the next
    BUFFER unmasked           whether blocks that no mask touches have code of their own
    parallel scatter          whether a scatter may take its indices out of order
"""

from dataclasses import replace

from lumora.backends.gpu import (
    exponentials,
    placement,
    scatters,
    tensor_cores,
    thread_mapping,
    tile_loops,
    tiler,
    transfers,
)
from lumora.backends.gpu.hardware import THREADS
from lumora.backends.gpu.policy import GpuPolicy
from lumora.backends.gpu.program import GpuProgram
from lumora.compiler.choices import Chooser, Kind
from lumora.compiler.ir.region import Region
from lumora.compiler.tiling.tiler import tile_region


def tile_for_gpu(region: Region, choose: Chooser, policy: GpuPolicy) -> GpuProgram:
    region, scatter = region.map_values(tiler.merge_reduced_axes), scatters.find_scatter(region)
    region = region.map_values(exponentials.mark_cheap_exponentials)
    if scatter and choose("parallel scatter", policy.parallel_scatter_options(), Kind.STRUCTURE):
        region = scatters.without_order(region, scatter)
        policy = replace(policy, scattered=scatter.axis)
    policy = policy.for_region(region)
    has_producer = choose("producer warp", policy.producer_options(region), Kind.STRUCTURE)
    # Every worker must release what a producer copies, so with a producer none can be idle.
    threads = THREADS if has_producer else choose("threads", policy.gpu.block_sizes)
    builder = tiler.GpuTileBuilder(choose, policy, has_producer, threads)
    tiles = tile_region(region, builder)
    if scatter and policy.scattered:
        tiles = scatters.only_at_last_occurrence(tiles, scatter, builder)
    tiles = replace(tiles, body=tensor_cores.products_last(tiles.body, builder.matmuls))
    tiles = tile_loops.loop_over_tiles(tiles, builder)
    tiles = transfers.plan_transfers(tiles, builder)  # Each tile of that loop has its own.
    # Threads come before memory: their layouts decide which buffers can stay in registers.
    return placement.place_buffers(tiles, thread_mapping.map_threads(tiles, builder), builder)
