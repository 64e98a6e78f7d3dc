"""Says in words what a tile program does. It reads the program, and not the decisions behind it."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axis
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, TileProgram, loads, stages
from lumora.compiler.ir.tiles import first_tile_value as extent_at
from lumora.graph import index as ix
from lumora.graph.index import Sizes

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_REDUCTIONS = {"sum": "sum", "max": "maximum", "prod": "product"}
_GPU_MEMORY = {"register": "registers", "shared": "shared memory", "swizzled": "shared memory"}


def schedule_in_words(programs: Sequence[TileProgram], sizes: Sizes, workers: int) -> str:
    """There are two `programs` with split-K, of which the second only merges partial results."""
    clauses = list(_Description(programs[0], sizes).clauses(workers))
    if len(programs) > 1:
        clauses.append("the reduction is split between tiles, and a second phase merges the parts")
    return "; ".join(dict.fromkeys(clauses))


def buffers_in_words(results: Sequence[Buffer], buffers: Sequence[Buffer], sizes: Sizes) -> str:
    """The results, and then the operands in the order by which a schedule names them."""

    def name(buffer: Buffer) -> str:
        scope = "" if buffer.scope == "data" else f"{buffer.scope} "
        return f"{scope}{buffer.dtype.name}[{_product(ix.concrete(buffer.shape, sizes))}]"

    operands = ", ".join(name(x) for x in buffers if x not in results)
    return ", ".join(map(name, results)) + (f" from {operands}" if operands else "")


class _Description:
    def __init__(self, program: TileProgram, sizes: Sizes) -> None:
        self.program, self.sizes = program, sizes
        self.stages = list(stages(program.fast_path))
        self.stores = [x for x, _ in self.stages if x.target.buffer.scope != "local"]
        self.results = [stage.target.buffer for stage in self.stores]
        read = {access.buffer for stage, _ in self.stages for access in stage.accesses}
        self.operands = [x for x in program.buffers if x in read and x not in self.results]
        self.reductions = [(stage, loops) for stage, loops in self.stages if stage.kind]

    def clauses(self, workers: int) -> Iterator[str]:
        yield self._tiles(workers)
        for stage, loops in self.reductions:
            yield self._blocks(stage, loops)
        if any(isinstance(x, Conditional) for _, ls in self.stages for y in ls for x in y.body):
            yield "blocks that are masked whole are skipped"
        main, _ = max(self.stages, key=self._points)
        if hasattr(self.program, "layouts"):
            yield from self._threads(main, self.program)
        else:
            yield self._vectors(main)
        for stage, _ in self.stages:
            if not stage.kind and stage.target.buffer.scope == "local":
                yield from self._copy(stage)
        if any(stage.is_epilogue for stage in self.stores):
            yield "results are finished and stored straight from the registers"
        yield from self._layouts()
        if len(self.program.fast_path) < len(self.program.body):
            yield "a tile that would overflow is computed again as written"

    def _extents(self, axes: Sequence[Axis]) -> list[int]:
        return [n for axis in axes if (n := extent_at(axis.extent, self.sizes)) != 1] or [1]

    def _points(self, placed: tuple[Stage, tuple[BlockLoop, ...]]) -> tuple[int, bool]:
        stage, loops = placed
        blocks = prod(extent_at(loop.count, self.sizes) for loop in loops)
        return blocks * prod(self._extents(stage.axes + stage.reduced)), stage.kind == "sum"

    def _tiles(self, workers: int) -> str:
        count = prod(extent_at(n, self.sizes) for _, n in self.program.grid)
        if tile := getattr(self.program, "tile_loop", None):  # Its grid counts groups of tiles.
            outer = [n for var, n in self.program.grid if var.name != f"{tile.name}_group"]
            count = prod(extent_at(n, self.sizes) for n in outer) * (tile.high + 1)
        shape = max((self._extents(stage.axes) for stage in self.stores), key=prod)
        results = "1 result" if shape == [1] else f"{_product(shape)} results"
        order = ", written in order" if any(stage.serial for stage in self.stores) else ""
        idle = f", too few for {workers:,} workers" if count < workers else ""
        return f"{_counted(count, 'tile')} of {results}{order}{idle}"

    def _blocks(self, stage: Stage, loops: tuple[BlockLoop, ...]) -> str:
        article = "the" if sum(x.kind == stage.kind for x, _ in self.reductions) == 1 else "a"
        subject = f"{article} {_REDUCTIONS.get(stage.kind, stage.kind)}"
        terms = _product(self._extents(stage.reduced))
        if loops and stage.initial:  # It carries its total from block to block.
            blocks = _counted(extent_at(loops[-1].count, self.sizes), "block")
            online = ", rescaled online" if stage.initial.op != "load" else ""
            return f"{subject} runs in {blocks} of {terms}{online}"
        halo = " is computed for each tile with a halo and" if self._has_halo(stage) else ""
        return f"{subject}{halo} takes {terms} terms in one pass"

    def _vectors(self, stage: Stage) -> str:
        tile = stage.registers
        if tile.vector_axis is None or tile.lanes == 1:
            return "scalar code"
        words = f"vectors of {tile.lanes} along {self._axis(tile.vector_axis, stage)}"
        if not stage.kind or tile.rows * tile.vectors == 1:
            return words
        shape = f"{_counted(tile.rows, 'row')} by {_counted(tile.vectors, 'vector')}"
        return f"{words}, {shape} in registers"

    def _threads(self, stage: Stage, gpu: Any) -> Iterator[str]:
        layout = gpu.layouts[stage]
        if matmul := gpu.matmuls.get(stage.name):
            yield f"tensor cores ({matmul.mma.name}) multiply, on {_product(matmul.warps)} warps"
        else:
            threads = 1 << layout.thread_mask(stage.axes + stage.reduced).bit_count()
            each = _counted(layout.per_thread(stage.axes), "value")
            yield f"{_counted(threads, 'thread')} to a tile, with {each} each"
            if (sharing := 1 << layout.thread_mask(stage.reduced).bit_count()) > 1:
                yield f"{sharing} threads share each {_REDUCTIONS.get(stage.kind, stage.kind)}"
            if layout.lanes > 1:
                yield f"vectors of {layout.lanes} along {self._axis(layout.vector_axis, stage)}"
        if gpu.ping_pong:
            yield "two groups of warps take turns between the products"
        if gpu.tile_loop:
            (loop,) = (x for x in gpu.body if isinstance(x, BlockLoop) and x.block == gpu.tile_loop)
            yield f"a thread block takes {extent_at(loop.count, self.sizes):,} tiles at a time"
        yield f"a multiprocessor runs {_counted(gpu.resident, 'tile')} at once"

    def _axis(self, axis: Axis, stage: Stage) -> str:
        if axis in stage.reduced:
            return "the reduced axis"
        at = max((store.target.at for store in self.stores), key=len)
        for position, index in enumerate(at):
            if axis in ix.free(index):
                return "the last axis" if position == len(at) - 1 else f"axis {position}"
        return f"an inner axis of {extent_at(axis.extent, self.sizes):,}"

    def _copy(self, stage: Stage) -> Iterator[str]:
        """A map that fills a local buffer from operands alone is packing."""
        sources = list(dict.fromkeys(x.attr.buffer for x in loads(stage.value)))
        if not sources or not all(x in self.operands for x in sources):
            return
        names = " and ".join(map(self._name, sources))
        subject = names if len(sources) == 1 else f"a value computed from {names}"
        halo = " with a halo" if self._has_halo(stage) else ""
        gpu: Any = self.program
        if not hasattr(gpu, "layouts"):
            yield f"{subject} is packed{halo}"
            return
        local = stage.target.buffer
        if local in gpu.transfers:
            yield f"a producer warp copies {subject} into shared memory ahead of its use"
            return
        memory = _GPU_MEMORY.get(gpu.stored(local).scope, "device memory")
        ring = gpu.rings.get(local)
        ahead = f", {_counted(ring.depth - 1, 'block')} ahead" if ring and ring.depth > 1 else ""
        yield f"{subject} is staged in {memory}{halo}{ahead}"

    def _has_halo(self, producer: Stage) -> bool:
        """Whether a later reduction slides a window over what `producer` stores."""

        def is_window(access: Access, stage: Stage) -> bool:
            used = map(ix.free, access.at if access.buffer == producer.target.buffer else ())
            return any(free & {*stage.axes} and free & {*stage.reduced} for free in used)

        return any(is_window(x, stage) for stage, _ in self.reductions for x in stage.accesses)

    def _layouts(self) -> Iterator[str]:
        for buffer in self.program.buffers:
            if buffer.panel:
                axis, width = buffer.panel[:2]
                yield f"{self._name(buffer)} is stored in panels of {width} along its axis {axis}"
            elif tuple(buffer.stored_shape) != tuple(buffer.shape):
                stored = _product(ix.concrete(buffer.stored_shape, self.sizes))
                yield f"{self._name(buffer)} is stored as {stored}"

    def _name(self, buffer: Buffer) -> str:
        if buffer not in self.operands:
            return "the result"
        if len(self.operands) == 1:
            return "the operand"
        number = self.operands.index(buffer)
        is_early = number < len(_ORDINALS)
        return f"the {_ORDINALS[number]} operand" if is_early else f"operand {number + 1}"


def _product(extents: Sequence[int]) -> str:
    return " x ".join(map(str, extents))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
