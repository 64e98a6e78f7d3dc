"""Places each local buffer in registers, shared memory or device memory, and sizes pipelines."""

from collections import defaultdict
from collections.abc import Iterable

from lumora.backends.gpu import maps
from lumora.backends.gpu.hardware import LINE_BYTES, SWIZZLE_BYTES, THREADS, VECTOR_BYTES
from lumora.backends.gpu.layouts import Layouts, ThreadLayout, alignment, is_rolled, results_at_once
from lumora.backends.gpu.program import GpuProgram, PingPong, RingBuffer
from lumora.backends.gpu.tensor_cores import is_computed_in_tile
from lumora.backends.gpu.tiler import GpuTileBuilder
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.tiles import (
    BlockLoop,
    Conditional,
    Stage,
    TileProgram,
    access_at,
    loads,
    stages,
    stride,
)
from lumora.graph import index as ix


def place_buffers(tiles: TileProgram, layouts: Layouts, builder: GpuTileBuilder) -> GpuProgram:
    """Fills registers first, then shared memory. Spare shared memory deepens pipelines."""
    gpu, policy = builder.gpu, builder.policy
    fast_path = {x: layouts[x] for x, _ in stages(tiles.fast_path) if x in layouts}
    storage = _in_registers(layouts, [*builder.copies, *builder.transfers])
    partials = _cross_warp_buffers(layouts, gpu.warp)
    kept = [storage[x.buffer] for x in builder.kept.values() if x.buffer in storage]
    registers = policy.estimate_registers(fast_path, {*storage}, {*builder.matmuls}, kept)
    for buffer in builder.transfers:
        storage[buffer] = _in_shared_memory(buffer, pad_rows=False)
    available = gpu.shared_bytes - builder.ring_bytes

    # What tensor cores read must be in shared memory, so it goes first; then the rest, by size.
    remaining = [x for x in [*tiles.locals, *partials.values()] if x not in storage]
    # A fallback's buffers leave shared memory to the fast path.
    eligible = {x for stage in fast_path for x in (stage.target.buffer, partials.get(stage))}
    used = 0
    for buffer in sorted(remaining, key=lambda x: (x not in builder.padded, x.nbytes)):
        shared = _in_shared_memory(buffer, pad_rows=buffer not in partials.values())
        storage[buffer] = buffer
        if buffer in eligible and used + aligned_bytes(shared) <= available:
            storage[buffer], used = shared, used + aligned_bytes(shared)

    copies = (x for x in layouts if gpu.has_async_copies and x.target.buffer in builder.copies)
    asynchronous = {x for x in copies if _can_be_asynchronous(x, layouts[x], storage, tiles.sizes)}
    in_loops = {x: loops[-1] for x, loops in stages(tiles.body) if loops and x in asynchronous}
    in_loops = {x: loop for x, loop in in_loops.items() if loop.block != builder.tile_loop}
    fitting = [n for n in policy.resident_blocks(registers) if used <= gpu.shared_bytes_each(n)]
    resident = 1 if builder.transfers else builder.choose("resident", [*fitting, 1])
    free = min(gpu.shared_bytes_each(resident), available) - used
    rings = _add_rings(builder, in_loops, storage, free)
    ping_pong = _find_ping_pong(tiles, builder, storage, partials)
    if ping_pong and not builder.choose("ping-pong", policy.ping_pong_options()):
        ping_pong = None
    return GpuProgram(
        **vars(tiles),
        layouts=layouts,
        storage=storage,
        partials={stage: storage[buffer] for stage, buffer in partials.items()},
        matmuls=builder.matmuls,
        padded=builder.padded,
        asynchronous=frozenset(asynchronous),
        rings=rings,
        transfers=builder.transfers,
        ring_bytes=builder.ring_bytes,
        ping_pong=ping_pong,
        stored_by_row=maps.stored_by_row(layouts, builder),
        unmasked=maps.unmasked(layouts, builder),
        tile_loop=builder.tile_loop,
        registers=registers,
        multiprocessors=gpu.multiprocessors,
        resident=resident,
        threads=builder.threads,
        warp=gpu.warp,
        has_fma=gpu.has_fma,
    )


def aligned_bytes(buffer: Buffer) -> int:
    """The size of `buffer`, rounded up to whole lines, or to whole periods of its swizzle."""
    return buffer.nbytes + -buffer.nbytes % (SWIZZLE_BYTES if buffer.panel else LINE_BYTES)


def _in_registers(layouts: Layouts, copies: Iterable[Buffer]) -> dict[Buffer, Buffer]:
    """One thread's slice of each buffer that has the same thread layout in every stage."""
    seen = defaultdict[Buffer, set[object]](set)
    parts, refused = {}, set(copies)
    for stage, layout in layouts.items():
        for buffer, at, _ in (x for x in stage.accesses if x.buffer.scope == "local"):
            dimensions = [[axis for axis in layout.digits if axis in ix.free(i)] for i in at]
            seen[buffer].add(tuple(layout.digits[axis] for axes in dimensions for axis in axes))
            shape = tuple(map(layout.per_thread, dimensions))
            parts[buffer] = buffer._replace(shape=shape, scope="register")
            if is_rolled(stage, layout) and any(dimensions):  # A loop cannot index registers.
                refused.add(buffer)
    return {x: part for x, part in parts.items() if len(seen[x]) == 1 and x not in refused}


def _cross_warp_buffers(layouts: Layouts, warp: int) -> dict[Stage, Buffer]:
    """For each reduction that spans warps, the buffer in which they exchange partial results."""
    buffers = {}
    for stage, layout in layouts.items():
        if warps := layout.thread_mask(stage.reduced) & (THREADS - warp):
            writers = 1 << (layout.thread_mask(stage.axes) | warps).bit_count()
            name, results = f"{stage.target.buffer.name}_parts", results_at_once(stage, layout)
            buffers[stage] = Buffer(name, stage.value.dtype, (results, writers), "local")
    return buffers


def _in_shared_memory(buffer: Buffer, pad_rows: bool) -> Buffer:
    """Rows of an even number of vectors get one more, so that a column has no bank conflicts."""
    if buffer.panel:
        return buffer._replace(scope="swizzled")
    *rows, last = buffer.shape or (1,)
    if rows and pad_rows and ix.high(last) * buffer.dtype.itemsize % (2 * VECTOR_BYTES) == 0:
        buffer = buffer._replace(shape=(*rows, last + VECTOR_BYTES // buffer.dtype.itemsize))
    return buffer._replace(scope="shared")


def _can_be_asynchronous(
    stage: Stage, layout: ThreadLayout, storage: dict[Buffer, Buffer], sizes: tuple[ix.Var, ...]
) -> bool:
    """Whether the stage only moves aligned words or vectors from device memory to shared memory."""
    axis, lanes, source = layout.vector_axis, layout.lanes, stage.value.attr
    if stage.value.op != "load" or source.guarded or not axis:
        return False
    # Past an axis's end a gather looks up the last index again, so there must be one.
    may_be_empty = any(ix.free(a.extent) <= {*sizes} and ix.low(a.extent) < 1 for a in stage.axes)
    if stage.value.parts and (may_be_empty or is_computed_in_tile(stage.value)):
        return False
    accesses = source, stage.target._replace(buffer=storage[stage.target.buffer])
    if any(x.buffer.scope == "local" for x in accesses) or lanes * stage.value.dtype.itemsize < 4:
        return False
    start = ix.Var("vector", 0, max(axis.high // lanes, 1)).index * lanes
    offsets = [x.buffer.offset(access_at(x, {axis: start}).at) for x in accesses]
    is_contiguous = lanes == 1 or all(stride(x, axis, lanes) == 1 for x in accesses)
    return is_contiguous and all(alignment(x) % lanes == 0 for x in (axis.extent, *offsets))


def _find_ping_pong(
    tiles: TileProgram,
    builder: GpuTileBuilder,
    storage: dict[Buffer, Buffer],
    partials: dict[Stage, Buffer],
) -> PingPong | None:
    """Finds a loop with work between two products, in which the warpgroups share no result."""
    for loop in dict.fromkeys(loops[-1] for _, loops in stages(tiles.body) if loops):
        body = loop.body
        while len(body) == 1 and isinstance(body[0], Conditional) and not loads(body[0].condition):
            body = body[0].body
        run = [x for x in body if isinstance(x, Stage)]
        computed = [x for x in run if x.target.buffer not in builder.transfers]
        is_private = all(
            storage.get(x.target.buffer, x.target.buffer).scope == "register" for x in computed
        )
        if len(run) < len(body) or not is_private or not partials.keys().isdisjoint(run):
            continue
        products = [i for i, x in enumerate(computed) if x.name in builder.matmuls]
        names = [computed[i].name for i in products]
        has_gap = len(products) > 1 and products[1] > products[0] + 1
        has_transfers = len(computed) < len(run)
        if has_gap and has_transfers and all(builder.matmuls[x].mma.warps > 1 for x in names):
            return PingPong(loop.block, *names[:2])
    return None


def _add_rings(
    builder: GpuTileBuilder,
    copies: dict[Stage, BlockLoop],
    storage: dict[Buffer, Buffer],
    free: int,
) -> dict[Buffer, RingBuffer]:
    """Pipelines each loop's copies, within `free` bytes. Their `storage` gains an axis of slots."""
    rings = {}
    for loop in dict.fromkeys(copies.values()):
        buffers = [stage.target.buffer for stage, around in copies.items() if around is loop]
        slot_bytes = sum(aligned_bytes(storage[buffer]) for buffer in buffers)
        max_depth = min(free // slot_bytes, ix.high(loop.count)) + 1
        fitting = [n for n in builder.policy.pipeline_depths() if n <= max_depth]
        depth = builder.choose(f"{loop.block} depth", [*fitting, 1])
        if depth == 1:
            continue
        free -= (depth - 1) * slot_bytes
        for buffer in buffers:
            slot, rings[buffer] = storage[buffer], RingBuffer(loop.block, depth)
            panel = slot.panel and slot.panel._replace(axis=slot.panel.axis + 1)
            storage[buffer] = slot._replace(shape=(depth, *slot.shape), panel=panel)
    return rings
