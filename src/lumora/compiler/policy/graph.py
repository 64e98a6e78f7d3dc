"""The interface through which the passes over a whole graph ask what is preferred.

The passes decide what is legal, and ask only about that. So any answer gives a correct program.
The passes that tile one region ask `tiles.TilePolicy` in the same way.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from lumora.compiler.fusion.regions import FusionGroup, Layouts
from lumora.compiler.fusion.uses import FusionPolicy
from lumora.compiler.ir.expr import Axes, Region, volume
from lumora.compiler.policy.fusion import DefaultFusionPolicy
from lumora.compiler.policy.weight_layout import choose_panels
from lumora.compiler.target import Target
from lumora.compiler.tuning import GraphTuning
from lumora.graph.node import Node


@dataclass(frozen=True)
class GraphPolicy:
    target: Target
    tuning: GraphTuning

    def fusion_policy(self, nodes: list[Node], save_memory: bool) -> FusionPolicy:
        """Says which of `nodes` are better materialised than fused into their readers."""
        return DefaultFusionPolicy(nodes, self.tuning, save_memory)

    def merges_siblings(self, merged_work: int, separate_work: int) -> bool:
        return merged_work < self.tuning.merged_work_share * separate_work

    def weight_layouts(self, groups: Iterable[FusionGroup]) -> Layouts:
        return choose_panels(groups, self.target) if self.target.has_panels else {}

    def runs_early(self, result_bytes: int, operand_bytes: int) -> bool:
        """Whether a kernel should run as soon as this operand is ready, so that it can be freed."""
        return result_bytes < operand_bytes > self.tuning.early_release_bytes

    def split_k_sizes(self, region: Region, reduced: Axes) -> list[int]:
        """The lengths worth trying for a part of the first `reduced` axis."""
        if volume(region.axes) > self.tuning.split_k_max_results:
            return []
        length, max_parts = reduced[0].high + 1, self.tuning.split_k_max_parts
        sizes = [max(terms // volume(reduced[1:]), 1) for terms in self.tuning.split_k_terms]
        return [size for size in sizes if 2 * size <= length <= max_parts * size]

    def prefetches(self, bytes_read: int, nbytes: int) -> bool:
        """Whether a worker that waits for a kernel should prefetch this weight of it."""
        return bytes_read > self.tuning.prefetched_read_share * nbytes

    def delays_reuse(self, nbytes: int) -> bool:
        """Whether a dead buffer should keep its memory until the next wave of kernels has run."""
        return nbytes <= self.tuning.delayed_reuse_bytes
