"""`Policy`: the one interface through which the passes ask what is preferred.

A pass knows only what is legal, and clamps or checks each answer. So a policy can make a program
slow, but never wrong. Where an answer is a list of options, the first is the default, and the
autotuner may try the others.

Each device has a subclass in its `policy.py`, with the numbers in the `tuning.py` beside it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lumora.compiler.choices import Chooser
from lumora.compiler.fusion.regions import FusionGroup
from lumora.compiler.fusion.uses import FusionPolicy
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Panel
from lumora.compiler.ir.expr import Axes, Axis, Expr, volume
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import RegisterTile
from lumora.compiler.laws.rewrite import Offer
from lumora.compiler.policy.algorithms import rank_algorithms
from lumora.compiler.policy.fusion import DefaultFusionPolicy
from lumora.compiler.policy.layouts import channel_axes
from lumora.compiler.policy.weight_layout import choose_panels
from lumora.compiler.target import Target
from lumora.compiler.tuning import Tuning
from lumora.graph.node import Node

Lanes = Mapping[Axis, int]  # The axes that may be vectorised, each with its most lanes.


class LoopNest(NamedTuple):
    """A stage that is still to be scheduled: `value` at each point of `axes` and `reduced`."""

    value: Expr
    axes: tuple[Axis, ...]  # They are parallel, and may be reordered.
    reduced: tuple[Axis, ...] = ()
    writes: Access | None = None  # The stage's target, if its layout is already fixed.

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.reduced


@dataclass(frozen=True)
class Policy:
    target: Target
    tuning: Tuning

    # For the whole graph.

    def algorithms(self, offer: Offer, axes: Axes) -> Sequence[str]:
        """Which of a law's rewrites are worth having for a result with these axes."""
        return rank_algorithms(offer, axes, self.target, self.tuning)

    def fusion_policy(self, nodes: list[Node], save_memory: bool) -> FusionPolicy:
        """Says which of `nodes` are better materialised than fused into their readers."""
        return DefaultFusionPolicy(nodes, self.tuning, save_memory)

    def merges_siblings(self, merged_work: int, separate_work: int) -> bool:
        return merged_work < self.tuning.merged_work_share * separate_work

    def innermost_axes(
        self, groups: Iterable[FusionGroup], tables: frozenset[Node]
    ) -> Mapping[Node, set[int]]:
        """The axes of intermediates that are worth pricing as their innermost."""
        return channel_axes(groups, tables) if self.tuning.stores_halos else {}

    def weight_layouts(
        self, groups: Iterable[FusionGroup], for_dots: bool = True
    ) -> dict[Node, Panel]:
        target = self.target if for_dots else replace(self.target, dots=())
        return choose_panels(groups, target) if target.has_panels else {}

    def runs_early(self, result_bytes: int, operand_bytes: int) -> bool:
        """Whether a kernel should run as soon as this operand is ready, so that it can be freed."""
        return result_bytes < operand_bytes > self.tuning.early_release_bytes

    def shares_device(self) -> bool:
        """Whether independent kernels should each be tiled for a part of the device."""
        return False

    def split_k_sizes(self, region: Region, reduced: Axes, nested: Axes) -> list[int]:
        """The lengths worth trying for a part of the first `reduced` axis.

        Each term is itself a reduction over `nested`, so that even a short axis may be long work.
        """
        if volume(region.axes) > self.tuning.split_k_max_results:
            return []
        length, max_parts = reduced[0].high + 1, self.tuning.split_k_max_parts
        steps = volume(reduced[1:]), volume((*reduced[1:], *nested))
        sizes = sorted({max(terms // n, 1) for terms in self.tuning.split_k_terms for n in steps})
        sizes[-1] = max(sizes[-1], -(-length // max_parts))  # No reduction is too long to split.
        return [size for size in sizes if 2 * size <= length <= max_parts * size]

    def prefetches(self, bytes_read: int, nbytes: int) -> bool:
        """Whether a worker that waits for a kernel should prefetch this weight of it."""
        return bytes_read > self.tuning.prefetched_read_share * nbytes

    def delays_reuse(self, nbytes: int) -> bool:
        """Whether a dead buffer should keep its memory until the next wave of kernels has run."""
        return nbytes <= self.tuning.delayed_reuse_bytes

    # For one kernel.

    def merge_options(self) -> Sequence[bool]:
        """Whether neighbouring axes that are contiguous everywhere become one."""
        return [False]

    def tile_orders(self, region: Region) -> Sequence[bool]:
        """Whether the last axis changes slowest from tile to tile, and not fastest."""
        return [False, True]

    def tile_shapes(self, region: Region) -> Mapping[str, Mapping[Axis, int]]:
        """Named sets of tile sizes to start from. Other axes take the first of `tile_sizes`."""
        return {"by reuse": {}}

    def tile_sizes(self, region: Region, axis: Axis, inner_points: int) -> Sequence[int]:
        """How many positions of an output `axis` one tile covers.

        Axes are asked about from the last to the first. `inner_points` is the product of the sizes
        that were chosen for the later ones.
        """
        raise NotImplementedError

    def block_sizes(self, group: Sequence[Expr]) -> Sequence[int]:
        """How many positions of its first reduced axis a `group` of reductions takes at a time."""
        raise NotImplementedError

    def copy_options(self, x: Expr, nest: LoopNest, registers: RegisterTile) -> Sequence[bool]:
        """Whether `x`, a part of `nest.value`, is first copied into a local buffer.

        That is packing on a CPU, and staging in shared memory on a GPU. With no options at all,
        the operands of `x` are asked about instead.
        """
        raise NotImplementedError

    def is_worth_sharing(self, x: Expr) -> bool:
        """Whether a value that several stages of a block need is computed once and stored."""
        parts = ex.walk([x])
        is_cheap = len(parts) <= self.tuning.unshared_operations
        if is_cheap and not any(part.op in ex.TRANSCENDENTALS for part in parts):
            return False
        return ex.volume(ex.axes_of(x)) <= self.tuning.copy_elements

    def row_options(self, row: Expr) -> Sequence[bool]:
        """Whether a row that is both reduced and written out is stored, and so computed once."""
        if volume(ex.axes_of(row)) > self.tuning.copy_elements:
            return [False]
        is_slow = any(x.op in ex.TRANSCENDENTALS and x.free == row.free for x in ex.walk([row]))
        return [True, False] if is_slow else [False]

    def is_stream(self, load: Expr, nest: LoopNest) -> bool:
        """Whether a stage rereads a small part of an operand that is too large for the L2 cache."""
        buffer, cache = load.attr.buffer, self.target.far_cache
        part = volume(x for x in nest.all_axes if x in load.free) * buffer.dtype.itemsize
        uses = volume(x for x in nest.all_axes if x not in load.free)
        is_small = part <= self.tuning.stream_cache_share * cache
        return is_small and uses >= self.tuning.stream_uses and buffer.nbytes > cache

    def register_tile(self, nest: LoopNest, lanes: Lanes, choose: Chooser) -> RegisterTile:
        """The vector axis, register tile, unrolling and prefetching of a stage.

        These decisions depend on one another, so the policy puts its options to `choose` itself.
        The vector axis must be one of `lanes`, and the row axis another of the parallel axes.
        """
        return RegisterTile()

    def epilogue_options(self, operations: int) -> Sequence[bool]:
        """Whether that many operations are computed straight from a reduction's registers."""
        return [False]
