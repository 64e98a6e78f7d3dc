"""One run of the pipeline: what each pass is given, and what it leaves for the later ones.

`pipeline.py` has the order. The passes themselves are in the files that are imported here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from lumora.compiler.algebra.extract import AlgebraicForm
from lumora.compiler.backend import Backend
from lumora.compiler.choices import NO_DOTS, NO_SHARING, Choices, Chooser, Kind
from lumora.compiler.dot_operands import adapt_dot_operands
from lumora.compiler.executable import Executable, arguments, loop_lengths
from lumora.compiler.fusion.boundaries import place_boundaries
from lumora.compiler.fusion.dataflow import build_dataflow
from lumora.compiler.fusion.horizontal import fuse_moments, fuse_siblings
from lumora.compiler.fusion.layouts import (
    ROW_MAJOR,
    free_intermediates,
    lay_out,
    layout_decision,
    legal_layouts,
)
from lumora.compiler.fusion.producers import fusable_edges, fuse_producers
from lumora.compiler.fusion.regions import Innermost
from lumora.compiler.fusion.scans import lower_scans
from lumora.compiler.fusion.uses import Preference
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.laws.apply import RewrittenGraph
from lumora.compiler.planning.arena import place_in_arena
from lumora.compiler.planning.bufferise import bufferise
from lumora.compiler.planning.lifetimes import find_lifetimes
from lumora.compiler.planning.link import call_kernels, link_plan
from lumora.compiler.planning.ordering import order_kernels
from lumora.compiler.planning.sharing import share_device
from lumora.compiler.planning.steps import Step, kernel_calls
from lumora.compiler.policy.interface import Policy
from lumora.compiler.tiling.merge_axes import merge_axes
from lumora.compiler.tiling.split_k import split_k
from lumora.graph.index import Index, Sizes, Var
from lumora.graph.index_checks import check_indices
from lumora.graph.node import Node
from lumora.graph.state_rollback import guard_state_updates


@dataclass
class TiledRegion:
    region: Region  # As written.
    decisions: Chooser  # The options that there were, and those that were taken.
    form: AlgebraicForm
    parts: list[Region] = field(default_factory=list)  # Two with split-K, and else one.
    programs: list[TileProgram] = field(default_factory=list)  # One for each part.


@dataclass
class Compilation:
    sizes: Sizes
    backend: Backend
    policy: Policy
    choices: Choices
    equivalent_forms: Callable[[Region], Mapping[str, AlgebraicForm]]
    lower: Callable[[TileProgram], Kernel]
    rewrite: Callable[[frozenset[tuple[str, str]], bool], tuple[RewrittenGraph, Chooser]]
    # For each slot after the outputs: its position among the arguments, and a weight's layout.
    slots: Sequence[tuple[int, Panel | None]] = ()
    may_fail: bool = True

    def run(self, passes: Iterable[Callable[[Compilation], None]]) -> Compilation:
        for apply in passes:
            apply(self)
        return self

    def with_choices(self, choices: Choices) -> Compilation:
        """A copy that can go on with other schedules."""
        other = copy(self)
        other.choices = choices
        return other

    def apply_laws(self) -> None:
        fusion = self.choices.fusion
        self.rewritten, self.algorithms = self.rewrite(fusion.algorithms, fusion.save_memory)

    def adapt_dot_operands(self) -> None:
        dots = () if NO_DOTS in self.choices.fusion.flipped else self.policy.target.dots
        self.adapted = adapt_dot_operands(self.rewritten, dots)

    def guard_state_updates(self) -> None:
        graph = self.adapted.graph
        self.graph = guard_state_updates(graph)
        # Only where reading the error word is a transfer is it worth proving that it stays clear.
        if getattr(self.backend, "has_own_memory", False) and not graph.checks:
            roots = [*graph.outputs, *(new for _, new in graph.updates)]
            self.may_fail = check_indices(roots).in_range is not None

    def lower_scans(self) -> None:
        self.main = lower_scans(self.graph)

    def fuse(self) -> None:
        self.dataflows, fusion = {}, self.choices.fusion
        stored, nested = self.adapted.stored, self.adapted.nested
        self.tunable: list[tuple[str, Preference]] = []  # The decisions that may be flipped.
        for block in self.main.with_bodies():
            policy = self.policy.fusion_policy(block.nodes, fusion.save_memory)
            boundaries = place_boundaries(block, policy, fusion.flipped, stored, nested)
            self.dataflows[block] = build_dataflow(block, boundaries.materialised)
            self.tunable += boundaries.tunable

    def fuse_siblings(self) -> None:
        for block, dataflow in self.dataflows.items():
            may_cross = self.policy.tuning.crosses_sums
            self.dataflows[block] = fuse_siblings(dataflow, self.policy.merges_siblings, may_cross)

    def fuse_moments(self) -> None:
        """Only a cost model that compares kernels can tell where the one pass pays."""
        if self.policy.tuning.compares_kernels:
            self.dataflows = {block: fuse_moments(x) for block, x in self.dataflows.items()}

    def fuse_producers(self) -> None:
        self.unfused, self.edges = dict(self.dataflows), {}
        for block, dataflow in self.unfused.items():
            pinned = [*block.results, *block.snapshots]
            edges = fusable_edges(dataflow, pinned) if self.policy.tuning.stores_halos else ()
            self.edges[block] = list(edges)
            chosen = self.choices.fusion.flipped
            self.dataflows[block] = fuse_producers(dataflow, self.edges[block], chosen)

    def order_kernels(self) -> None:
        for block, dataflow in self.dataflows.items():
            self.dataflows[block] = order_kernels(dataflow, self.policy.runs_early)

    def lay_out_intermediates(self) -> None:
        chosen, width = dict(self.choices.fusion.layouts), self.policy.target.panel
        self.layout_options: dict[Node, dict[str, Innermost]] = {}
        self.intermediate_layouts = {}
        for block, dataflow in self.unfused.items():
            axes = self.policy.innermost_axes(dataflow.groups.values(), self.adapted.tables)
            for node in free_intermediates(dataflow, block.results):
                legal = legal_layouts(node, width).items() if axes.get(node) else ()
                if options := {name: x for name, x in legal if x.axis in axes[node]}:
                    self.layout_options[node] = options
                if layout := options.get(chosen.get(layout_decision(node), ROW_MAJOR)):
                    self.intermediate_layouts[node] = layout

    def lay_out_weights(self) -> None:
        groups = (group for x in self.dataflows.values() for group in x.groups.values())
        avoids_dots = NO_DOTS in self.choices.fusion.flipped
        self.layouts = self.policy.weight_layouts(groups, for_dots=not avoids_dots)
        has_dots = any(panel.group > 1 for panel in self.layouts.values())
        # The decisions for the whole graph that may be flipped.
        self.switches = [NO_DOTS] if has_dots or avoids_dots else []
        for block, dataflow in self.dataflows.items():
            self.dataflows[block] = lay_out(dataflow, {**self.intermediate_layouts, **self.layouts})

    def bufferise(self) -> None:
        self.steps: Sequence[Step] = bufferise(self.graph, self.main, self.dataflows, self.layouts)
        # The cache holds no graph, so arguments are named by their place in the rewritten one.
        positions = {node: i for i, node in enumerate(arguments(self.rewritten.graph))}
        self.slots = [(positions[x], self.layouts.get(x)) for x in arguments(self.graph)]
        self.launch_sizes: Sequence[Var | Index] = [
            *self.sizes,
            *loop_lengths(self.rewritten.graph),
        ]

    def share_device(self) -> None:
        if self.policy.shares_device():
            shared = share_device(self.steps, self.policy.tuning)
            if any(call.region.share < 1 for call, _ in kernel_calls(shared)):
                self.switches.append(NO_SHARING)
            if NO_SHARING not in self.choices.fusion.flipped:
                self.steps = shared
        # Repeated layers have equal regions.
        self.regions = {call.region.key: call.region for call, _ in kernel_calls(self.steps)}

    def choose_forms(self) -> None:
        self.tiled = []
        for key, region in self.regions.items():
            choose = Chooser(self.choices.schedules[key], is_cold=self.choices.is_cold)
            forms = self.equivalent_forms(region)
            form = forms[choose("form", list(forms), Kind.STRUCTURE)]
            self.tiled.append(TiledRegion(region, choose, form))

    def merge_axes(self) -> None:
        for x in self.tiled:
            options, x.parts = self.policy.merge_options(), [x.form.region]
            merged = merge_axes(x.form.region) if any(options) else x.form.region
            if merged != x.form.region and x.decisions("merge axes", options, Kind.STRUCTURE):
                x.parts = [merged]

    def split_k(self) -> None:
        for x in self.tiled:
            x.parts = split_k(x.parts[0], x.decisions, self.policy.split_k_sizes)

    def tile(self) -> None:
        """See `tiling/tiler.py`. A GPU also maps the stages to threads, and places buffers."""
        for x in self.tiled:
            for part in x.parts:
                own = part if part.share == x.region.share else replace(part, share=x.region.share)
                x.programs.append(self.backend.tile(own, x.decisions))
                x.decisions.prefix = "merge "  # This keeps the second kernel's decisions apart.

    def lower_to_loops(self) -> None:
        self.programs = [program for x in self.tiled for program in x.programs]
        self.kernels = [self.lower(program) for program in self.programs]

    def print_source(self) -> None:
        self.sources = [self.backend.print(kernel) for kernel in self.kernels]

    def place_in_arena(self) -> None:
        self.steps = call_kernels(self.steps, {x.region.key: x.parts for x in self.tiled})
        self.arena = place_in_arena(find_lifetimes(self.steps, self.policy.delays_reuse))

    def link_plan(self) -> None:
        sizes, prefetches = self.launch_sizes, self.policy.prefetches
        plan = link_plan(self.steps, self.programs, self.arena, sizes, prefetches)
        plan = plan._replace(may_fail=self.may_fail)
        scratch_bytes = max((kernel.scratch_bytes for kernel in self.kernels), default=0)
        self.executable = Executable(plan, self.sources, scratch_bytes, self.slots)

    def load(self) -> None:
        graph = self.rewritten.graph
        self.launch = self.executable.load(graph, self.backend, self.choices.rehearse)
