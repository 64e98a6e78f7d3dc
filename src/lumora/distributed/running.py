"""One call of a rank's schedule."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from lumora.distributed.collectives import Collectives, Memory
from lumora.distributed.exchanges import Collective
from lumora.distributed.schedule import Loop, Round, Schedule, Step
from lumora.distributed.segments import Segment
from lumora.errors import BoundsError
from lumora.graph import Graph, Node, concrete

Values = dict[Node, Memory]


class Call:
    """`later` is the number of stages after this one.

    A rank that meets a bad index notes it in `failure` and goes on, for the others wait for it.
    """

    def __init__(
        self,
        programs: Mapping[Graph, Any],
        link: Collectives,
        later: int,
        sizes: Any,
        spans: list[Any] | None,
    ) -> None:
        self._programs, self._link, self._later = programs, link, later
        self._sizes, self._spans = sizes, spans
        self.failure: BoundsError | None = None
        self._overwritten: list[tuple[Node, Memory, list[Memory]]] = []

    def run(self, schedule: Schedule, values: Values, steps: slice = slice(None)) -> None:
        for step, spent in zip(schedule.steps[steps], schedule.spent[steps], strict=True):
            self._step(step, values)
            for node in spent:
                del values[node]

    def commit(self, schedule: Schedule, values: Values) -> None:
        if schedule.commit:
            self._step(schedule.commit, values)

    def roll_back(self) -> None:
        """Put back what this call's scatters have overwritten."""
        for state, old, indices in reversed(self._overwritten):
            state.attr.array[tuple(map(np.asarray, indices))] = np.asarray(old)

    def _step(self, step: Step, values: Values) -> None:
        if isinstance(step, Segment):
            self._compute(step, values)
        elif isinstance(step, Round):
            self._exchange(step, values)
        else:
            self._loop(step, values)

    def _compute(self, segment: Segment, values: Values) -> None:
        program = self._programs[segment.graph]
        try:
            results = program.run([values[x] for x in segment.reads], self._sizes, self._spans)
        except BoundsError as error:  # Then this segment has changed no state.
            self.failure = self.failure or error
            values |= {x: np.zeros(concrete(x.shape, self._sizes), x.dtype) for x in segment.writes}
            return
        values.update(zip(segment.writes, results, strict=True))
        for state, old, indices in segment.undo:
            self._overwritten.append((state, values[old], [values[x] for x in indices]))

    def _exchange(self, step: Round, values: Values) -> None:
        link, sums = self._link, dict[str, dict[Node, Memory]]()
        for what, operand, result in step.exchanges:
            if isinstance(what, Collective) and operand and result:
                if what.kind == "sum":
                    sums.setdefault(what.mesh_axis, {})[result] = values[operand]
                else:
                    values[result] = link.stack(what.mesh_axis, values[operand])
            elif not isinstance(what, Collective):
                if operand:
                    link.send(values[operand], what.target, what.tag)
                if result:
                    shape = concrete(result.shape, self._sizes)
                    values[result] = link.receive(shape, result.dtype, what.source, what.tag)
        for axis, parts in sums.items():
            values.update(zip(parts, link.sums(axis, list(parts.values())), strict=True))
        link.finish()

    def _loop(self, step: Loop, values: Values) -> None:
        """One forward, one backward: a stage runs ahead by a turn for each stage after it.

        So the pipeline is kept full, and no more turns than that have their activations stored.
        """
        loop, body = step.scan.loop, step.body
        given = {loop.body.inputs[i]: values[x] for i, x in step.operands.items()}
        carries = {x: given.pop(x) for x in loop.body.inputs[: loop.carries] if x in given}
        inputs = loop.body.inputs[loop.carries :][: loop.sequences]
        sequences = {x: np.asarray(given.pop(x)) for x in inputs if x in given}
        (length,) = concrete((loop.length,), self._sizes)
        stacks = {
            number: np.empty(concrete(x.shape, self._sizes), x.dtype)
            for number, x in step.results.items()
            if number >= loop.carries
        }
        turns = range(length)[:: -1 if loop.reverse else 1]
        begun, ahead = deque[tuple[int, Values]](), self._later if body.forward else 0
        while turns or begun:
            if self._ends_early(step, carries):
                break
            while turns and len(begun) <= ahead:
                turn, turns = turns[0], turns[1:]
                begun.append((turn, given | {x: rows[turn, ...] for x, rows in sequences.items()}))
                self.run(body, begun[-1][1], slice(body.forward))
            turn, inside = begun.popleft()
            inside |= carries
            self.run(body, inside, slice(body.forward, None))
            carries = {x: inside[body.results[x]] for x in carries}
            for number, stack in stacks.items():
                stack[turn] = np.asarray(inside[body.results[number - loop.carries]])
        for number, x in step.results.items():
            values[x] = stacks[number] if number in stacks else carries[loop.body.inputs[number]]

    def _ends_early(self, step: Loop, carries: Values) -> bool:
        """Ranks exchange values in each iteration, so all must leave together, also on failure."""
        loop = step.scan.loop
        if not loop.ends_early or step.scan.spans_stages:
            return False
        goes_on = self.failure is None and np.asarray(carries[loop.body.inputs[0]]).item()
        return self._link.any_in_stage(not goes_on)
