"""The pipeline: every pass from a graph to a loadable program, in order.

It is a pure function of the graph, the device and a set of choices. A pass knows which options are
legal, the policy says which it prefers, and `Choices` may name others. The autotuner in `search/`
finds good choices by calling the pipeline. No pass calls the autotuner.

`runtime/plan_cache.py` drives it: `autotune` gives the choices, `Pipeline.compile` the executable,
and `Executable.load` builds that and makes it ready to launch.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from lumora.compiler.algebra.extract import AlgebraicForm, equivalent_forms
from lumora.compiler.backend import Backend
from lumora.compiler.choices import Choices, Chooser, FusionChoices, Schedule
from lumora.compiler.executable import Executable, arguments, loop_lengths
from lumora.compiler.fusion.boundaries import place_boundaries
from lumora.compiler.fusion.dataflow import build_dataflow
from lumora.compiler.fusion.horizontal import fuse_siblings
from lumora.compiler.fusion.scans import lower_scans
from lumora.compiler.fusion.weight_layout import lay_out_weights
from lumora.compiler.ir.expr import Panel, Region
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.planning.arena import place_in_arena
from lumora.compiler.planning.bufferise import bufferise
from lumora.compiler.planning.lifetimes import find_lifetimes
from lumora.compiler.planning.link import call_kernels, link_plan
from lumora.compiler.planning.ordering import order_kernels
from lumora.compiler.planning.steps import Step, count_runs, kernel_calls
from lumora.compiler.policy.graph import GraphPolicy
from lumora.compiler.tiling.split_k import split_k
from lumora.graph.index import Index, Sizes, Var
from lumora.graph.node import Graph, Node
from lumora.graph.state_rollback import guard_state_updates


class FusedGraph(NamedTuple):
    steps: list[Step]
    regions: dict[str, Region]  # The distinct ones, by key. Repeated layers share theirs.
    runs: Counter[str]  # How often one call runs each.
    layouts: dict[Node, Panel | None]  # For each argument, in the order of their slots.
    tunable: list[str]  # The fusion decisions that a search may flip.


class TiledRegion(NamedTuple):
    region: Region  # As written.
    form: AlgebraicForm
    kernels: list[tuple[Region, TileProgram]]  # Two with split-K, and else one.
    decisions: Chooser  # The options that there were, and those that were taken.


class Pipeline:
    """Compiles one graph for one device, with whatever choices it is given.

    The passes form three stages, because the search stops after each. It prices a fusion by its
    regions and a schedule by its tiles, and generates code only for what it is going to time.
    """

    def __init__(self, graph: Graph, sizes: Sizes, backend: Backend) -> None:
        self.graph, self.sizes, self.backend = graph, sizes, backend
        self.policy = GraphPolicy(backend.target, backend.tuning)
        # The search asks for these again and again.
        self.equivalent_forms = cache(equivalent_forms)
        self._fused: dict[FusionChoices, FusedGraph] = {}

    def compile(self, choices: Choices) -> Executable:
        """The runtime keeps the result in the cache, and calls its `load`."""
        # Fusion comes first, because it makes the regions that everything else works on.
        fused = self.fuse(choices.fusion)
        # Regions are independent from here on, so equal ones are tiled and searched once.
        tiled = [self.tile(region, choices.schedules[key]) for key, region in fused.regions.items()]
        # Code and memory come last, because both depend on the tiles.
        executable = self.generate(fused.steps, tiled, [*self.sizes, *loop_lengths(self.graph)])
        # The cache holds no graph, so arguments are named by their place in the traced one.
        positions = {node: i for i, node in enumerate(arguments(self.graph))}
        return executable._replace(slots=[(positions[x], at) for x, at in fused.layouts.items()])

    def fuse(self, choices: FusionChoices) -> FusedGraph:
        """From the graph to calls of regions."""
        if choices in self._fused:
            return self._fused[choices]
        # It adds index checks to the graph, which must be fused like anything else.
        graph, policy = guard_state_updates(self.graph), self.policy
        # Nothing is fused across the edge of a loop, so loops are split off first.
        main = lower_scans(graph)
        dataflows, tunable = {}, []
        for block in main.with_bodies():
            fusion_policy = policy.fusion_policy(block.nodes, choices.save_memory)
            boundaries = place_boundaries(block, fusion_policy, choices.flipped)
            dataflow = build_dataflow(block, boundaries.materialised)
            # Shared work shows only in finished regions, and merging them changes the order.
            dataflow = fuse_siblings(dataflow, policy.merges_siblings)
            dataflows[block] = order_kernels(dataflow, policy.runs_early)
            tunable += boundaries.tunable
        # A weight has one layout, so that waits until all of its readers are known.
        layouts = policy.weight_layouts(x for y in dataflows.values() for x in y.groups.values())
        dataflows = {block: lay_out_weights(x, layouts) for block, x in dataflows.items()}
        # What can be overwritten in place depends on the order of the kernels.
        steps = bufferise(graph, main, dataflows, layouts)
        regions = {call.region.key: call.region for call, _ in kernel_calls(steps)}
        slots = {node: layouts.get(node) for node in arguments(graph)}
        self._fused[choices] = FusedGraph(steps, regions, count_runs(steps), slots, tunable)
        return self._fused[choices]

    def tile(self, region: Region, schedule: Schedule) -> TiledRegion:
        """From one region to tile programs."""
        choose, options = Chooser(schedule), self.equivalent_forms(region)
        # Algebra comes before loops, because it changes which reductions there are.
        form = options[choose("form", list(options))]
        kernels = []
        # Split-K comes before tiling, so that the parts and their merge each get their own tiles.
        for part in split_k(form.region, choose, self.policy.split_k_sizes):
            # Tiling is one top-down walk, in `tiling/tiler.py`, since each step needs the sizes
            # from the last: tiles, reduction blocks and skipping them, register tiles, packing.
            # A GPU then maps the stages to threads, and places their buffers.
            kernels.append((part, self.backend.tile(part, choose)))
            choose.prefix = "merge "  # This keeps the second kernel's decisions apart.
        return TiledRegion(region, form, kernels, choose)

    def generate(
        self, steps: list[Step], tiled: Sequence[TiledRegion], sizes: Sequence[Var | Index]
    ) -> Executable:
        """From tile programs to source, and to a plan that runs it."""
        tiles = [program for x in tiled for _, program in x.kernels]
        loops = [self.backend.lower(program) for program in tiles]
        sources = [self.backend.print(kernel) for kernel in loops]
        # Memory is placed only now, because split-K brings buffers of its own.
        steps = call_kernels(steps, {x.region.key: [part for part, _ in x.kernels] for x in tiled})
        arena = place_in_arena(find_lifetimes(steps, self.policy.delays_reuse))
        # Waits come after addresses, because reusing memory adds dependencies.
        plan = link_plan(steps, tiles, arena, sizes, self.policy.prefetches)
        return Executable(plan, sources, max((x.scratch_bytes for x in loops), default=0))
