"""A graph compiled for a mesh: partitioned, assigned to stages, scheduled, and built in segments.

`MeshProgram` has the methods that `lm.compile` expects of any device's program.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

import lumora as lm
from lumora.distributed.collectives import Communicator, RankArray
from lumora.distributed.executor import RankExecutor, Values
from lumora.distributed.failures import plan_vote
from lumora.distributed.marks import SHARDING_AXES
from lumora.distributed.partition import partition
from lumora.distributed.schedule import LoopStep, RankSchedule, build_schedule
from lumora.distributed.segments import ComputeStep
from lumora.distributed.sharding import MeshAxis, MeshSharding, shard_over_mesh
from lumora.distributed.stage_assignment import StageAssignment
from lumora.distributed.stage_boundaries import add_stage_boundaries
from lumora.distributed.states import StateShard
from lumora.distributed.world import world
from lumora.graph import Graph, Node, bounds_error, concrete, make

_mesh_numbers = count()


class RankContext:
    """What the programs of one mesh share on this rank."""

    def __init__(
        self, axes: dict[str, MeshAxis], comm: Communicator, device: str, name: str
    ) -> None:
        self.axes, self.comm, self.device, self.name = axes, comm, device, name
        self.key, self.lock = f"mesh {next(_mesh_numbers)}", threading.RLock()
        self.threads = world().threads()
        self.is_leader = world().machine.Split(axes["pipeline"].coordinate).rank == 0
        self.shards = WeakKeyDictionary[lm.State, StateShard]()
        self.weights = WeakSet[Node]()

    def leaders_first(self, compile_all: Callable[[], None]) -> None:
        """One rank of each stage on each machine goes first. The others then hit the cache."""
        world().run_on_all(compile_all if self.is_leader else lambda: None)
        world().run_on_all(compile_all if not self.is_leader else lambda: None)


class MeshProgram:
    """`build(graph, sizes, options)` compiles a graph for this rank's own device."""

    def __init__(
        self, rank: RankContext, graph: Graph, sizes: Any, options: Any, build: Callable[..., Any]
    ) -> None:
        self._rank, self._graph = rank, graph
        self._precheck, defer_updates = plan_vote(graph)
        local, state_shardings = self._partition(graph)
        self._schedule = self._schedule_stage(local, state_shardings, defer_updates)
        self._compile(sizes, options, build)

    def _partition(self, graph: Graph) -> tuple[Graph, dict[lm.State, MeshSharding]]:
        """Partition along the data axis, and then partition the result along the tensor axis."""
        shards, states = self._rank.shards, [x.attr for x in graph.leaves("state")]
        self._input_shardings: list[MeshSharding] = [{} for _ in graph.inputs]
        state_shardings: dict[lm.State, MeshSharding] = {x: {} for x in states}
        axes = [self._rank.axes[name] for name in SHARDING_AXES if self._rank.axes[name].ranks > 1]
        for axis in axes:
            placed = {x: shards[x].shardings[axis] for x in states if x in shards}
            graph, of_inputs, of_states = partition(graph, axis, placed)
            for shardings, sharding in zip(self._input_shardings, of_inputs, strict=True):
                shardings[axis] = sharding
            for state, sharding in of_states.items():
                state_shardings[state][axis] = sharding
        return graph, state_shardings

    def _schedule_stage(
        self, graph: Graph, shardings: dict[lm.State, MeshSharding], defer_updates: bool
    ) -> RankSchedule:
        """Assign the graph to pipeline stages, place any new states, and schedule this stage."""
        shards, states = self._rank.shards, graph.leaves("state")
        _, stages, stage = self._rank.axes["pipeline"]
        updated, output_count = dict(graph.updates), len(graph.outputs)
        roots = add_stage_boundaries([*graph.outputs, *updated.values()], stages)
        updates = dict(zip(updated, roots[output_count:], strict=True))
        owners = {x: shards[x.attr].owner for x in states if x.attr in shards}
        assignment = StageAssignment(roots[:output_count], updates, owners, range(stages), count())
        for x in states:
            if x.attr not in shards:
                local, owner = lm.State.zeros(concrete(x.shape, {}), x.dtype), assignment.owners[x]
                shards[x.attr] = StateShard(local, shardings[x.attr], owner, stage, self._rank.comm)
        self._shards = {x.attr: shards[x.attr] for x in states}
        leaves = {x: make("state", (), x.dtype, x.shape, shards[x.attr].local) for x in states}
        results = assignment.results()
        self._inputs, self._outputs = graph.inputs, results[:output_count]
        return build_schedule(results, stage, leaves, defer_updates)

    def _compile(self, sizes: Any, options: Any, build: Callable[..., Any]) -> None:
        graphs = [step.graph for step in _compute_steps(self._schedule)]
        # Layers repeat, and a repeat hits the cache. So the distinct ones share the search time.
        self._distinct = list({_signature(x): x for x in reversed(graphs)}.values())
        seconds = options.seconds and options.seconds / max(len(self._distinct), 1)
        threads = options.threads or self._rank.threads
        options = replace(options, device=self._rank.device, search=seconds, threads=threads)
        self._programs: dict[Graph, Any] = {}

        def compile_all() -> None:
            self._programs.update({x: build(x, sizes, options) for x in graphs})
            if precheck := self._precheck:
                self._programs[precheck] = build(precheck, sizes, replace(options, search=0))

        self._rank.leaders_first(compile_all)
        self._rank.weights |= {x for graph in graphs for x in graph.leaves("weight")}

    def run(self, arrays: Sequence[RankArray], sizes: Any, spans: Any = None) -> list[RankArray]:
        comm, (_, stages, stage) = self._rank.comm, self._rank.axes["pipeline"]
        executor = RankExecutor(self._programs, comm, stages - 1 - stage, sizes, spans)
        own = map(shard_over_mesh, arrays, self._input_shardings)
        values = dict(zip(self._inputs, own, strict=True))
        with self._rank.lock, world().collective_call():
            for state, shard in self._shards.items():
                state.on(self._rank.key, lambda _: shard)  # noqa: B023  (It is called at once.)
            succeeded = self._run_and_vote(executor, arrays, values)
            if succeeded:
                if self._schedule.commit:
                    executor.compute(self._schedule.commit, values)
                outputs = self._broadcast_outputs(values, sizes)
            else:
                executor.roll_back()
            comm.wait(with_sends=True)
        if executor.failure or not succeeded:
            raise executor.failure or bounds_error(self._graph, sizes, "on this rank or another")
        # An argument that is returned is copied, because its owner may change it.
        return [np.array(x) if any(x is y for y in arrays) else x for x in outputs]

    def _run_and_vote(
        self, executor: RankExecutor, arrays: Sequence[RankArray], values: Values
    ) -> bool:
        """Whether every rank's indices were in range. `failures.py` explains the two orders."""
        if self._precheck:
            arguments = dict(zip(self._graph.inputs, arrays, strict=True))
            checked = [arguments[x] for x in self._precheck.inputs]
            (in_range,) = self._programs[self._precheck].run(checked, executor.sizes)
            if self._rank.comm.any_rank(not np.asarray(in_range)):
                return False
            executor.run(self._schedule, values)
            return True
        executor.run(self._schedule, values)
        in_range = self._schedule.in_range is None or np.asarray(values[self._schedule.in_range])
        return not self._rank.comm.any_rank(executor.failure is not None or not in_range)

    def _broadcast_outputs(self, values: Values, sizes: Any) -> list[RankArray]:
        own = {key: values[x] for key, x in self._schedule.results.items()}
        return [
            self._rank.comm.broadcast(own.get(number), concrete(x.shape, sizes), x.dtype, stage)
            for number, stage, x in self._outputs
        ]

    def tune(self, seconds: float, sizes: Any) -> None:
        def tune_all() -> None:
            for graph, program in self._programs.items():
                # With no time, a program still picks up what was found for an equal one.
                searches = self._rank.is_leader and graph in self._distinct
                program.tune(seconds / len(self._distinct) if searches else 0.0, sizes)

        self._rank.leaders_first(tune_all)

    def report(self) -> Any:
        """One report for all of this rank's segments, in which equal kernels are merged."""
        reports = [x.report() for x in self._programs.values()]
        kernels: dict[str, Any] = {}
        for kernel in (x for report in reports for x in report.kernels):
            renamed = replace(kernel, name=f"kernel{len(kernels)}", runs=0, reads=())
            merged = kernels.get(kernel.source, renamed)
            kernels[kernel.source] = replace(merged, runs=merged.runs + kernel.runs)
        base = reports[0] if reports else lm.compile(lambda: (), device="reference").report()
        return replace(
            base,
            device=f"{base.device}; {self._rank.name}",
            graph=self._graph,
            kernels=list(kernels.values()),
            scratch_bytes=sum(x.scratch_bytes for x in reports),
        )


def _compute_steps(schedule: RankSchedule) -> Iterator[ComputeStep]:
    for step in [*schedule.steps, schedule.commit]:
        if isinstance(step, LoopStep):
            yield from _compute_steps(step.body)
        elif isinstance(step, ComputeStep):
            yield step


def _signature(graph: Graph) -> tuple[Any, ...]:
    return tuple((x.op, x.shape) for x in graph.nodes())
