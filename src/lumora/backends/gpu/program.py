"""A tile program in which every stage has its threads, and every local buffer its memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from lumora.backends.gpu.hardware import THREADS
from lumora.backends.gpu.layouts import MOST_HELD, Layout
from lumora.backends.gpu.tensor_cores import DEPTH, Product
from lumora.compiler.ir.expr import Axis, Buffer
from lumora.compiler.ir.tiles import Stage, TileProgram, stages
from lumora.graph import index as ix
from lumora.graph.index import Var

# The most that one tensor-core instruction loses of a sum of like-signed terms (docs/gpu.md). An
# A100 is the worst: twice, it cuts eight terms by under 2^-24 each and their sum by under 2^-23.
STEP_ERROR = 2 * (8 * 2.0**-24 + 2.0**-23)


class Ring(NamedTuple):
    """A buffer with a slot for each of `depth` blocks of a sweep, filled ahead of their use."""

    block: Var
    depth: int


@dataclass(frozen=True)
class BlockProgram(TileProgram):
    """A local buffer's home is a buffer whose scope says where it lies.

    `register`: each thread has the points that its stages' layouts give it. `shared`, or `swizzled`
    as groups of warps read it. `local`: in the device's memory, if all else is full.
    """

    layouts: Mapping[Stage, Layout]
    homes: Mapping[Buffer, Buffer]
    exchanges: Mapping[Stage, Buffer]  # Where warps meet to finish a reduction.
    products: Mapping[Buffer, Product]  # By the buffer that receives each.
    padded: Mapping[Buffer, Mapping[Axis, int]]
    asynchronous: frozenset[Stage]
    rings: Mapping[Buffer, Ring]
    registers: int  # Roughly what a thread keeps from stage to stage.
    resident: int
    warp: int

    @property
    def across_warps(self) -> int:
        """The bits of a thread's number that name its warp."""
        return THREADS - self.warp

    @property
    def truncation(self) -> float:
        """Tensor cores round each step of a sum towards zero, so those errors do not cancel."""
        steps = [
            prod(ix.high(sweep.count) for sweep in sweeps) * product.layout.span(stage.reduced[0])
            for stage, sweeps in stages(self.body)
            if (product := self.product(stage))
        ]
        return sum(steps) / DEPTH * STEP_ERROR

    def product(self, stage: Stage) -> Product | None:
        return self.products.get(stage.target.buffer) if stage.kind else None

    @property
    def placement(self) -> list[str]:
        lines = [f"{self.resident} blocks to a multiprocessor, and threads:"]
        for stage, _ in stages(self.body):
            buffer, product = stage.target.buffer, self.product(stage)
            how = product.mma.name if product else "ahead" * (stage in self.asynchronous)
            home = self.homes.get(buffer, buffer)
            lines.append(
                f"  {buffer.name} {home.scope}{list(home.shape)}: {self.layouts[stage]} {how}"
            )
        return lines


def is_rolled(stage: Stage, layout: Layout) -> bool:
    """Whether a thread finishes one vector at a time, in place of holding all of its results."""
    return bool(stage.serial) or layout.held(stage.axes) > MOST_HELD


def results_at_once(stage: Stage, layout: Layout) -> int:
    if is_rolled(stage, layout):
        return layout.lanes if layout.vector_axis in stage.axes else 1
    return layout.held(stage.axes)
