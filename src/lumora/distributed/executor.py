"""Running one call of a rank's schedule: compiled segments, communication and pipelined loops."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lumora.distributed.collectives import Communicator, RankArray
from lumora.distributed.comm_ops import SendRecv
from lumora.distributed.schedule import CommStep, LoopStep, RankSchedule
from lumora.distributed.segments import ComputeStep
from lumora.errors import BoundsError
from lumora.graph import Graph, Node, concrete

Values = dict[Node, RankArray]


@dataclass
class RankExecutor:
    """`sizes` binds the dynamic dimensions of this call, and `spans` collects its timeline.

    A rank that meets a bad index records it in `failure` and carries on: the others wait for it.
    """

    programs: Mapping[Graph, Any]
    comm: Communicator
    later_stages: int
    sizes: Any
    spans: list[Any] | None
    failure: BoundsError | None = None
    _undo_log: list[tuple[Node, RankArray, list[RankArray]]] = field(default_factory=list)

    def run(self, schedule: RankSchedule, values: Values, steps: slice = slice(None)) -> None:
        for step, dead in zip(schedule.steps[steps], schedule.dead_after[steps], strict=True):
            if isinstance(step, ComputeStep):
                self.compute(step, values)
            elif isinstance(step, CommStep):
                self._communicate(step, values)
            else:
                self._loop(step, values)
            for node in dead:
                del values[node]

    def compute(self, step: ComputeStep, values: Values) -> None:
        arguments = [values[x] for x in step.reads]
        try:
            results = self.programs[step.graph].run(arguments, self.sizes, self.spans)
        except BoundsError as error:  # A program that fails has changed no state.
            self.failure = self.failure or error
            values |= {x: np.zeros(concrete(x.shape, self.sizes), x.dtype) for x in step.writes}
            return
        values.update(zip(step.writes, results, strict=True))
        for state, old, indices in step.undo:
            self._undo_log.append((state, values[old], [values[x] for x in indices]))

    def roll_back(self) -> None:
        """Restore what this call's scatters have overwritten."""
        for state, old, indices in reversed(self._undo_log):
            state.attr.array[tuple(map(np.asarray, indices))] = np.asarray(old)

    def _communicate(self, step: CommStep, values: Values) -> None:
        to_reduce = defaultdict[str, Values](dict)
        for op, operand, result in step.exchanges:
            if isinstance(op, SendRecv):
                if operand:
                    self.comm.send(values[operand], op.target, op.tag)
                if result:
                    shape = concrete(result.shape, self.sizes)
                    values[result] = self.comm.receive(shape, result.dtype, op.source, op.tag)
                continue
            assert operand and result
            if op.kind == "all_gather":
                values[result] = self.comm.all_gather(op.mesh_axis, values[operand])
            else:
                to_reduce[op.mesh_axis][result] = values[operand]
        for axis, partial in to_reduce.items():
            sums = self.comm.all_reduce(axis, list(partial.values()))
            values.update(zip(partial, sums, strict=True))
        self.comm.wait()

    def _loop(self, step: LoopStep, values: Values) -> None:
        """The 1F1B schedule: a stage runs ahead by one microbatch for each stage after it.

        That keeps the pipeline full, and bounds the microbatches whose activations are in memory.
        """
        loop, body = step.scan.loop, step.body
        inputs, first_captured = loop.body.inputs, loop.carries + loop.sequences
        captured = {inputs[i]: values[x] for i, x in step.operands.items()}
        carries = {x: captured.pop(x) for x in inputs[: loop.carries] if x in captured}
        rows = [x for x in inputs[loop.carries : first_captured] if x in captured]
        sequences = {x: np.asarray(captured.pop(x)) for x in rows}
        stacks = {
            position: np.empty(concrete(x.shape, self.sizes), x.dtype)
            for position, x in step.results.items()
            if position >= loop.carries
        }
        (length,) = concrete((loop.length,), self.sizes)
        waiting = range(length)[::-1] if loop.reverse else range(length)
        in_flight = deque[tuple[int, Values]]()
        max_ahead = self.later_stages if body.forward_steps else 0
        while (waiting or in_flight) and not self._exits_early(step, carries):
            while waiting and len(in_flight) <= max_ahead:
                i, waiting = waiting[0], waiting[1:]
                frame = captured | {x: sequence[i, ...] for x, sequence in sequences.items()}
                self.run(body, frame, slice(body.forward_steps))
                in_flight.append((i, frame))
            i, frame = in_flight.popleft()
            frame |= carries
            self.run(body, frame, slice(body.forward_steps, None))
            carries = {x: frame[body.results[x]] for x in carries}
            for position, stack in stacks.items():
                stack[i] = np.asarray(frame[body.results[position - loop.carries]])
        for position, x in step.results.items():
            values[x] = stacks[position] if position in stacks else carries[inputs[position]]

    def _exits_early(self, step: LoopStep, carries: Values) -> bool:
        """The ranks communicate in every iteration, so all must exit together, even on failure."""
        loop = step.scan.loop
        if not loop.ends_early or step.scan.spans_stages:
            return False
        continues = self.failure is None and np.asarray(carries[loop.body.inputs[0]]).item()
        return self.comm.any_rank(not continues, within_stage=True)
