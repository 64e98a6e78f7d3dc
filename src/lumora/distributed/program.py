"""A graph made runnable on a mesh: split, dealt to stages, cut at its exchanges, and compiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

import lumora as lm
from lumora.distributed.collectives import Memory
from lumora.distributed.failures import bad_index, protection_for
from lumora.distributed.layouts import Cut, Split, part
from lumora.distributed.marks import SPLITTING_AXES
from lumora.distributed.partition import partition
from lumora.distributed.pipeline import Dealer
from lumora.distributed.running import Call, Values
from lumora.distributed.schedule import Loop, Schedule, schedule
from lumora.distributed.segments import Segment
from lumora.distributed.stages import cut_in_stages
from lumora.distributed.states import Shard
from lumora.distributed.world import world
from lumora.graph import Graph, concrete, make

if TYPE_CHECKING:
    from lumora.distributed.mesh import Mesh


class MeshProgram:
    def __init__(
        self, mesh: "Mesh", graph: Graph, sizes: Any, options: Any, build: Callable[..., Any]
    ) -> None:
        self._mesh, self._whole = mesh, graph
        self._stages = mesh._axes["pipeline"]
        self._precheck, self._defers_updates = protection_for(graph)
        self._plan(*self._split(graph))
        graphs = [x.graph for x in _segments(self._schedule)]
        # Layers repeat, and a repeat is found in the cache: only the first takes time to search.
        self._distinct = list({_outline(x): x for x in reversed(graphs)}.values())
        seconds = options.seconds and options.seconds / max(len(self._distinct), 1)
        threads = options.threads or mesh._threads
        options = replace(options, device=mesh.device, search=seconds, threads=threads)
        self._programs: dict[Graph, Any] = {}
        mesh._in_turns(lambda: self._programs.update({x: build(x, sizes, options) for x in graphs}))
        if precheck := self._precheck:
            unsearched = replace(options, search=0)
            mesh._in_turns(
                lambda: self._programs.update({precheck: build(precheck, sizes, unsearched)})
            )
        mesh._weights |= {x for graph in graphs for x in graph.leaves("weight")}

    def _split(self, graph: Graph) -> tuple[Graph, dict[lm.State, list[Cut]]]:
        mesh, states = self._mesh, [x.attr for x in graph.leaves("state")]
        self._input_cuts: list[list[Cut]] = [[] for _ in graph.inputs]
        state_cuts: dict[lm.State, list[Cut]] = {x: [] for x in states}
        for axis in (mesh._axes[name] for name in SPLITTING_AXES if mesh.shape[name] > 1):
            placed = {x: mesh._shards[x].layout(axis.name) for x in states if x in mesh._shards}
            graph, inputs, layouts = partition(graph, axis, placed)
            found = [(state_cuts[x], layout) for x, layout in layouts.items()]
            for cuts, layout in [*zip(self._input_cuts, inputs, strict=True), *found]:
                cuts += [Cut(axis, layout)] if isinstance(layout, Split) else []
        return graph, state_cuts

    def _plan(self, graph: Graph, cuts: dict[lm.State, list[Cut]]) -> None:
        shards, stages, states = self._mesh._shards, self._stages, graph.leaves("state")
        roots = cut_in_stages([*graph.outputs, *(new for _, new in graph.updates)], stages.ranks)
        outputs, news = roots[: len(graph.outputs)], roots[len(graph.outputs) :]
        kept = dict(zip((state for state, _ in graph.updates), news, strict=True))
        owners = {x: shards[x.attr].owner for x in states if x.attr in shards}
        dealer = Dealer(outputs, kept, owners, range(stages.ranks), count())
        for x in states:
            if x.attr not in shards:
                local = lm.State.zeros(concrete(x.shape, {}), x.dtype)
                place = dealer.owners[x], stages.place
                shards[x.attr] = Shard(local, cuts[x.attr], *place, self._mesh._link)
        self._shards = {x.attr: shards[x.attr] for x in states}
        own = {x: make("state", (), x.dtype, x.shape, shards[x.attr].local) for x in states}
        results = dealer.results()
        self._inputs, self._outputs = graph.inputs, results[: len(outputs)]
        self._schedule = schedule(results, stages.place, own, self._defers_updates)

    def run(self, arrays: Sequence[Memory], sizes: Any, spans: Any = None) -> list[Memory]:
        link, later = self._mesh._link, self._stages.ranks - 1 - self._stages.place
        call = Call(self._programs, link, later, sizes, spans)
        pairs = zip(arrays, self._input_cuts, strict=True)
        parts = (part(np.asarray(x), cuts) if cuts else x for x, cuts in pairs)
        values = dict(zip(self._inputs, parts, strict=True))
        with self._mesh._lock, world().together():
            for state, shard in self._shards.items():
                state.on(self._mesh._name, lambda _: shard)  # noqa: B023
            if self._precheck:
                is_good = self._vote(self._arguments_are_in_range(self._precheck, arrays, sizes))
                if is_good:
                    call.run(self._schedule, values)
            else:
                call.run(self._schedule, values)
                in_range = self._schedule.in_range
                passes = in_range is None or bool(np.asarray(values[in_range]))
                is_good = self._vote(passes and call.failure is None)
            if is_good:
                call.commit(self._schedule, values)
                outputs = self._spread(values, sizes)
            else:
                call.roll_back()
            link.finish(with_sends=True)
        if call.failure or not is_good:
            raise call.failure or bad_index(self._whole)
        # An argument that is given back is copied, for its owner may change it.
        return [np.array(x) if any(x is y for y in arrays) else x for x in outputs]

    def _arguments_are_in_range(
        self, precheck: Graph, arrays: Sequence[Memory], sizes: Any
    ) -> bool:
        given = dict(zip(self._whole.inputs, arrays, strict=True))
        (in_range,) = self._programs[precheck].run([given[x] for x in precheck.inputs], sizes)
        return bool(np.asarray(in_range))

    def _vote(self, is_good: bool) -> bool:
        """Whether every rank's indices are good."""
        has_failed = self._mesh._link.any(not is_good)
        self._mesh._link.finish()
        return not has_failed

    def _spread(self, values: Values, sizes: Any) -> list[Memory]:
        """Starts to send each output from its stage to the others."""
        own = {key: values[x] for key, x in self._schedule.results.items()}
        return [
            self._mesh._link.spread(own.get(number), concrete(x.shape, sizes), x.dtype, stage)
            for number, stage, x in self._outputs
        ]

    def tune(self, seconds: float, sizes: Any) -> None:
        def tune() -> None:
            for graph, program in self._programs.items():
                is_first = graph in self._distinct and self._mesh._compiles_first
                program.tune(seconds / len(self._distinct) * is_first, sizes)

        self._mesh._in_turns(tune)

    def report(self) -> Any:
        """Of this rank's kernels."""
        reports = [x.report() for x in self._programs.values()]
        kernels: dict[str, Any] = {}
        for kernel in (x for report in reports for x in report.kernels):
            first = replace(kernel, name=f"kernel{len(kernels)}", runs=0, reads=())
            known = kernels.get(kernel.source, first)
            kernels[kernel.source] = replace(known, runs=known.runs + kernel.runs)
        blank = reports[0] if reports else lm.compile(lambda: (), device="reference").report()
        return replace(
            blank,
            device=f"{blank.device}; {self._mesh}",
            graph=self._whole,
            kernels=list(kernels.values()),
            scratch_bytes=sum(x.scratch_bytes for x in reports),
        )


def _segments(schedule: Schedule) -> Iterator[Segment]:
    for step in schedule.steps:
        if isinstance(step, Loop):
            yield from _segments(step.body)
        elif isinstance(step, Segment):
            yield step
    if schedule.commit:
        yield schedule.commit


def _outline(graph: Graph) -> tuple[Any, ...]:
    return tuple((x.op, x.shape) for x in graph.nodes())
