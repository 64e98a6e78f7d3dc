"""The pipeline: every pass from a graph to a loaded program, in order.

It is a pure function of the graph, the device and a set of choices. A pass knows which options are
legal, the policy says which it prefers, and `Choices` may name others. The autotuner in `search/`
finds good choices by running parts of the pipeline. No pass calls the autotuner.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from lumora.compiler.algebra.extract import equivalent_forms
from lumora.compiler.backend import Backend
from lumora.compiler.choices import Choices, Chooser, FusionChoices, Schedule
from lumora.compiler.compilation import Compilation, TiledRegion
from lumora.compiler.executable import Executable
from lumora.compiler.ir.expr import Axes
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.laws.apply import AS_WRITTEN, RewrittenGraph, apply_laws
from lumora.compiler.laws.rewrite import Offer
from lumora.compiler.planning.steps import Step
from lumora.graph.index import Sizes
from lumora.graph.node import Graph

Pass = Callable[[Compilation], None]


class Passes(NamedTuple):
    """The passes in groups, because the search stops after fusion or tiling to price a choice."""

    fusion: list[Pass]
    tiling: list[Pass]
    generation: list[Pass]
    loading: list[Pass]  # A warm start does only this, with an executable from the cache.


def passes() -> Passes:
    return Passes(
        fusion=[
            Compilation.apply_laws,  # Algorithms decide which sums there are to fuse.
            Compilation.adapt_dot_operands,  # It may add a sum, and it changes what is stored.
            Compilation.guard_state_updates,  # Its index checks must be fused like anything else.
            Compilation.lower_scans,  # Nothing is fused across the edge of a loop.
            Compilation.fuse,  # It makes the regions, as `policy/fusion.py` prefers.
            Compilation.fuse_siblings,  # Shared work shows only in finished regions.
            Compilation.fuse_moments,
            Compilation.fuse_producers,  # It is priced kernel against kernel.
            Compilation.order_kernels,  # Merging regions has changed their dependencies.
            Compilation.lay_out_intermediates,  # Only now is it known which are stored.
            Compilation.lay_out_weights,  # A weight has one layout, so all readers must be known.
            Compilation.bufferise,  # What can be overwritten in place depends on the order.
            Compilation.share_device,  # Only the storage shows which kernels are independent.
        ],
        # Regions are independent here, so equal ones are tiled and searched once.
        tiling=[
            Compilation.choose_forms,  # Algebra changes which reductions there are.
            Compilation.merge_axes,  # A merged axis is what gets split and tiled.
            Compilation.split_k,  # The parts and their merge each get their own tiles.
            Compilation.tile,  # Tiles, blocks, registers, packing: the device's `policy.py`.
        ],
        generation=[
            Compilation.lower_to_loops,
            Compilation.print_source,
            Compilation.place_in_arena,  # Split-K has brought buffers of its own.
            Compilation.link_plan,  # Waits need addresses: reusing memory adds dependencies.
        ],
        loading=[Compilation.load],
    )


class Pipeline:
    """Runs the passes for one graph and one device, with whatever choices it is given.

    Without `allows_checks`, it uses no algorithm that could make a call fail.
    """

    def __init__(
        self, graph: Graph, sizes: Sizes, backend: Backend, allows_checks: bool = True
    ) -> None:
        self.graph, self.sizes, self.backend, self.passes = graph, sizes, backend, passes()
        self.policy, self._allows_checks = backend.policy, allows_checks
        # Cached, because the search asks for the same ones many times.
        self.equivalent_forms, self._rewritten = cache(equivalent_forms), cache(self._rewrite)
        self._lowered: dict[TileProgram, Kernel] = {}  # Those that were built ahead.
        self._fused: dict[FusionChoices, Compilation] = {}
        self._builds_ahead = False

    def _start(self, choices: Choices) -> Compilation:
        remembered = self.equivalent_forms, self._lower, self._rewritten
        return Compilation(self.sizes, self.backend, self.policy, choices, *remembered)

    def _rewrite(
        self, algorithms: frozenset[tuple[str, str]], save_memory: bool
    ) -> tuple[RewrittenGraph, Chooser]:
        decisions = Chooser(dict(algorithms))

        def choose(name: str, offer: Offer, axes: Axes) -> str:
            preferred = self.policy.algorithms(offer, axes)
            return decisions(name, [AS_WRITTEN] * save_memory + [*preferred])

        return apply_laws(self.graph, choose, self._allows_checks), decisions

    def compile(self, choices: Choices) -> Compilation:
        """Everything but loading, since the executable may be for another machine."""
        work = self.fuse(choices.fusion).with_choices(choices)
        return work.run([*self.passes.tiling, *self.passes.generation])

    def fuse(self, choices: FusionChoices) -> Compilation:
        if choices not in self._fused:
            self._fused[choices] = self._start(Choices(choices, {})).run(self.passes.fusion)
        return self._fused[choices]

    def tile(self, region: Region, schedule: Schedule, is_cold: bool = False) -> TiledRegion:
        work = self._start(Choices(FusionChoices(), {region.key: schedule}, is_cold=is_cold))
        work.regions = {region.key: region}
        return work.run(self.passes.tiling).tiled[0]

    def start_building_ahead(self) -> None:
        """For a program that will be loaded with no search. The device starts on its runtime."""
        self._builds_ahead = True
        self.build_ahead()

    def build_ahead(self, *tiled: TiledRegion) -> None:
        """Lets the device build regions' kernels while later regions are still being tiled."""
        backend = self.backend
        if self._builds_ahead and hasattr(backend, "build_ahead"):
            backend.build_ahead(self._sources(tiled))

    def _sources(self, tiled: Sequence[TiledRegion]) -> Iterator[str]:
        """Lazy, so that a device with no core to spare pays nothing."""
        for program in (program for region in tiled for program in region.programs):
            self._lowered[program] = self.backend.lower(program)
            yield self.backend.print(self._lowered[program])

    def _lower(self, program: TileProgram) -> Kernel:
        known = self._lowered.pop(program, None) if self._lowered else None
        return known or self.backend.lower(program)

    def generate(self, steps: Sequence[Step], tiled: TiledRegion) -> Executable:
        """A program of one region, for the search to time."""
        work = self._start(Choices(FusionChoices(), {}))
        work.steps, work.tiled, work.launch_sizes = steps, [tiled], tiled.region.sizes
        executable = work.run(self.passes.generation).executable
        return executable._replace(plan=executable.plan._replace(share=tiled.region.share))
