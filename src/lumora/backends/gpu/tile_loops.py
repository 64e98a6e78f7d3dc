"""Gives a thread block several neighbouring tiles, so that it does their common work once.

Before a matrix-vector product, for example, every tile would normalise the same vector. Here those
stages move in front of a loop over the tiles, and the vector may stay in registers throughout.
"""

from collections.abc import Iterator
from dataclasses import replace

from lumora.backends.gpu.tiler import GpuTileBuilder, widens_integer
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, TileProgram, loads, stages
from lumora.graph import index as ix


def loop_over_tiles(program: TileProgram, builder: GpuTileBuilder) -> TileProgram:
    """The loop is along the grid's fastest axis, whose coordinate becomes the loop's variable."""
    if not program.grid or not all(isinstance(n, int) for _, n in program.grid):
        return program
    *outer, (tile, count) = program.grid
    varying, buffers = _varying_steps(program.body, tile)
    hoisted = [step for step in program.body if step not in varying]
    has_common_work = any(loads(stage.value) for stage, _ in stages(tuple(hoisted)))
    counts = [ix.high(n) for _, n in program.grid]
    options = builder.policy.tiles_each(counts, has_common_work, builder.has_producer)
    each = builder.choose("tiles each", [min(n, counts[-1]) for n in options])
    if each <= 1:
        return program

    groups = ix.ceil_div(count, each)
    group = ix.Var(f"{tile.name}_group", 0, ix.high(groups) - 1)
    body = [
        _keep_operands(x, tile, buffers, builder, hoisted) if isinstance(x, Stage) else x
        for x in varying
    ]
    first = group.index * each
    loop = BlockLoop(tile, ix.least(each, count - first), tuple(body), first)
    builder.tile_loop = tile
    grid = (*outer, (group, groups)) if groups != 1 else tuple(outer)
    return replace(program, grid=grid, body=(*hoisted, loop))


def _varying_steps(steps: tuple[Step, ...], tile: ix.Var) -> tuple[list[Step], set[Buffer]]:
    """The steps that differ from one `tile` to the next, and the buffers that they write."""
    varying, written = set[Step](), set[Buffer]()
    used = {step: [*_expressions(step)] for step in steps}

    def varies(step: Step) -> bool:
        targets = (stage.target.buffer for stage, _ in stages((step,)))
        is_result = any(buffer.scope != "local" for buffer in targets)
        return is_result or any(_depends(x, tile, written) for x in used[step])

    # Iterate to a fixed point: once a sum is found to vary, so does its initialisation.
    while found := [step for step in steps if step not in varying and varies(step)]:
        varying.update(found)
        written.update(stage.target.buffer for stage, _ in stages(tuple(found)))
    return [step for step in steps if step in varying], written


def _expressions(step: Step) -> Iterator[Expr]:
    if isinstance(step, Stage):
        yield from (ex.load(step.target), step.value, step.initial or step.value)
        yield from (ex.integer(axis.index) for axis in step.axes + step.reduced)
        return
    yield step.condition if isinstance(step, Conditional) else ex.integer(step.count)
    for inner in step.body:
        yield from _expressions(inner)


def _depends(x: Expr, tile: ix.Var, varying: set[Buffer]) -> bool:
    is_ragged = any(tile in ix.free(axis.extent) for axis in ex.axes_of(x))
    return tile in x.free or is_ragged or any(y.attr.buffer in varying for y in loads(x))


def _keep_operands(
    stage: Stage, tile: ix.Var, varying: set[Buffer], builder: GpuTileBuilder, hoisted: list[Step]
) -> Stage:
    """Hoists the operands of a reduction that all tiles share, so that they stay in registers."""
    if not stage.kind or stage.name in builder.matmuls:
        return stage

    def is_common(x: Expr) -> bool:
        # A dot instruction needs its factors narrow, so they are kept before they are widened.
        is_long = bool(loads(x)) and not x.free.isdisjoint(stage.reduced)
        return is_long and not widens_integer(x) and not _depends(x, tile, varying)

    def keep(x: Expr) -> Expr | None:
        if not is_common(x):
            return None
        if x not in builder.kept:
            axes = builder.local_axes(x)
            builder.kept[x] = builder.local_buffer(axes, x.dtype, {})
            hoisted.append(Stage(builder.kept[x], x, axes))
        return ex.load(builder.kept[x])

    if not any(map(is_common, ex.walk([stage.value], into=lambda x: x.op != "load"))):
        return stage
    if not builder.choose(f"{stage.name} keeps", builder.policy.keep_options(stage)):
        return stage
    return replace(stage, value=ex.replace_outermost(stage.value, keep))
