"""What a device prefers inside one kernel: tile sizes, block sizes, copies and register tiles.

The passes in `compiler/tiling` know only what is legal, and ask a `TilePolicy` wherever they have
a choice. An answer is a list of options, the best first. The first is the default, and the
autotuner may try the others. Sizes may be any positive numbers. The passes clamp or check each
answer, so a policy can make a kernel slow, but never wrong.

The answers are in `backends/cpu/policy.py` and `backends/gpu/policy.py`, and their numbers in the
`tuning.py` beside each.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Expr, Region
from lumora.compiler.ir.tiles import RegisterTile

# These hold on every device.
MAX_COPY_ELEMENTS = 1 << 18  # A larger local buffer would not stay in a worker's cache.
MAX_UNSHARED_OPERATIONS = 5  # Recomputing this many costs less than a store and a load.
TRANSCENDENTALS = ("exp2", "log2", "sin")  # Each takes tens of instructions.


Lanes = Mapping[Axis, int]  # The axes that may be vectorised, each with the length of its vectors.


class LoopNest(NamedTuple):
    """A stage that is still to be scheduled: `value` at each point of `axes` and `reduced`."""

    value: Expr
    axes: tuple[Axis, ...]  # They are parallel, and may be reordered.
    reduced: tuple[Axis, ...] = ()
    writes: Access | None = None  # The stage's target, if its layout is already fixed.

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.reduced


class TilePolicy(Protocol):
    """The questions that tiling asks on every device."""

    def tile_sizes(self, region: Region, axis: Axis, inner_points: int) -> Sequence[int]:
        """How many positions of an output `axis` one tile covers.

        Axes are asked about from the last to the first. `inner_points` is the product of the sizes
        that were chosen for the later ones.
        """

    def block_sizes(self, group: Sequence[Expr]) -> Sequence[int]:
        """How many positions of its first reduced axis a `group` of reductions takes at a time."""

    def copy_options(self, x: Expr, nest: LoopNest, registers: RegisterTile) -> Sequence[bool]:
        """Whether `x`, a part of `nest.value`, is first copied into a local buffer.

        That is packing on a CPU, and staging in shared memory on a GPU. With no options at all,
        the operands of `x` are asked about instead.
        """

    def is_worth_sharing(self, x: Expr) -> bool:
        """Whether a value that several stages of a block need is computed once and stored."""
        parts = ex.walk([x])
        is_cheap = len(parts) <= MAX_UNSHARED_OPERATIONS
        if is_cheap and not any(part.op in TRANSCENDENTALS for part in parts):
            return False
        return ex.volume(ex.axes_of(x)) <= MAX_COPY_ELEMENTS


class VectorPolicy(TilePolicy, Protocol):
    """The further questions that a processor with vector registers is asked."""

    def register_tile(self, nest: LoopNest, lanes: Lanes, choose: Chooser) -> RegisterTile:
        """The vector axis, register tile, unrolling and prefetching  of a stage.

        These decisions depend on one another, so the policy puts its options to `choose` itself.
        The vector axis must be one of `lanes`, and the row axis another of the parallel axes.
        """

    def epilogue_options(self, value: Expr) -> Sequence[bool]:
        """Whether `value` is computed straight from the registers of the reduction before it."""
