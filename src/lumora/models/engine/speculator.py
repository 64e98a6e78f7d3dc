"""Speculative decoding: one step runs each sequence's newest token and a draft of those after it.

Drafted positions are tentative. The caller samples from each row of logits in turn, just as it
would without a draft, and gets the next row at once for as long as it appends the drafted tokens.
So a draft changes no token, whatever the sampler does. `confirm` then frees the unused positions.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumora.models.engine.draft_policy import CompileBudget, StepCosts
from lumora.models.engine.drafter import Draft
from lumora.models.engine.outcomes import Outcome, are_finite, is_finite, read_outcomes
from lumora.models.engine.sequence import Sequence
from lumora.models.engine.slots import SlotAllocator
from lumora.models.engine.steps import StepPrograms
from lumora.models.vision.encoder import Prompt


class Speculator:
    """`agree` gives every rank of a mesh the same timings, so that all decide alike.

    `compile_seconds` is what one program took to compile, and `token_ids` prepares a step's tokens.
    """

    def __init__(
        self,
        steps: StepPrograms,
        slots: SlotAllocator,
        token_ids: Callable[[Prompt], Any],
        compile_seconds: float,
        agree: Callable[[Any], Any],
    ) -> None:
        self._steps, self._slots, self._token_ids, self.agree = steps, slots, token_ids, agree
        self._budget, self._costs = CompileBudget(agree(compile_seconds)), dict[int, StepCosts]()
        self._has_failed = False

    def step(self, batch: list[Sequence]) -> dict[Sequence, Outcome] | None:
        """Checks drafts for sequences that each have a slot for their newest token.

        None if that would be slower, or has failed. They are then unchanged, for a plain step.
        """
        if self._has_failed or not any(x._drafter for x in batch):
            return None
        costs = self._costs_of(batch)
        for sequence in batch:
            if sequence._drafter:
                sequence._drafter.read(sequence._tokens)
        if not (costs.has_baseline(max(map(len, batch))) and self._may_check(batch, costs)):
            return None
        proposals = [_propose(x, costs) for x in batch]
        counts = costs.choose([x.chances for x in proposals])
        if not (any(counts) and self._compile(len(batch))):
            return None
        drafts = {
            x: draft.tokens[: self._slots.reserve(x._table, count)]
            for x, draft, count in zip(batch, proposals, counts, strict=True)
        }
        return self._check(drafts, costs) if any(drafts.values()) else None

    def record_plain(self, batch: list[Sequence], seconds: float) -> None:
        """Takes the time of a step without drafts, which checks are compared with."""
        if any(x._drafter for x in batch) and (seconds := self.agree(seconds)) > 0:
            self._costs_of(batch).record_plain(seconds, max(map(len, batch)))

    def confirm(self, sequence: Sequence) -> None:
        """Keeps the drafted positions whose tokens have been appended, and frees the others."""
        if sequence._tentative:
            self._slots.assign(sequence._table, sequence._tentative, sequence._accepted)
            self._slots.commit(sequence._table)
            sequence._tentative, sequence._accepted = 0, []
            sequence._ahead.clear()

    def look_ahead(self, sequence: Sequence, token: int) -> NDArray[np.float32] | None:
        """For a draft model: runs one more tentative token of a ready sequence, if it has room."""
        table = sequence._table
        if table.length != len(sequence) + sequence._tentative or not self._slots.reserve(table, 1):
            return None
        sequence._tentative += 1
        tokens = np.array([token], np.int32)
        logits = np.asarray(self._steps.last(tokens, *sequence._step_slots().arguments()))[0]
        if not are_finite(logits):
            return None
        sequence._ahead.append((token, logits))
        return np.asarray(logits)

    def _costs_of(self, batch: list[Sequence]) -> StepCosts:
        if len(batch) not in self._costs:
            self._costs[len(batch)] = StepCosts(len(batch))
        return self._costs[len(batch)]

    def _may_check(self, batch: list[Sequence], costs: StepCosts) -> bool:
        """Whether the program is compiled, or is worth compiling by now."""
        if self._steps.can_check(len(batch)):
            return True
        saving = costs.plain_seconds * (1 / len(batch) - costs.row_cost)
        return any(
            drafter.is_requested
            or self._budget.is_repaid(drafter.streak, drafter.max_length - len(x), saving)
            for x in batch
            if (drafter := x._drafter)
        )

    def _compile(self, width: int) -> bool:
        try:
            self._steps.prepare_check(width, is_urgent=True)
        except Exception as error:
            self._has_failed = True
            message = f"speculation is off, since its program did not compile: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return not self._has_failed

    def _check(
        self, drafts: dict[Sequence, list[int]], costs: StepCosts
    ) -> dict[Sequence, Outcome] | None:
        start = time.perf_counter()
        outcomes = self._run(drafts)
        seconds = self.agree(time.perf_counter() - start)
        rows = sum(map(len, drafts.values()))
        costs.record_check(seconds, rows)
        first = {}
        for sequence, draft in drafts.items():
            sequence.seconds += seconds * (1 + len(draft)) / (len(drafts) + rows)
            if outcomes is None:
                self._slots.assign(sequence._table, len(draft), [])
            else:
                first[sequence] = self._accept_draft(sequence, draft, outcomes[: 1 + len(draft)])
                outcomes = outcomes[1 + len(draft) :]
        return first or None

    def _run(self, drafts: dict[Sequence, list[int]]) -> list[Outcome] | None:
        """None after an error or a NaN. A draft may be the cause, and must fail no sequence."""
        rows = [(x, len(x) - 1 + i) for x, draft in drafts.items() for i in range(1 + len(draft))]
        slots = [x._step_slots(1 + len(draft)) for x, draft in drafts.items()]
        try:
            tokens = self._token_ids([t for x, ts in drafts.items() for t in (x._tokens[-1], *ts)])
            logits = self._steps.check(tokens, slots, [1 + len(x) for x in drafts.values()])
            outcomes = read_outcomes(self._steps, rows, logits)
        except Exception:
            return None
        return outcomes if all(map(is_finite, outcomes)) else None

    def _accept_draft(self, sequence: Sequence, draft: list[int], outcomes: list[Any]) -> Outcome:
        """The sequence's next outcome. The logits after it are kept for the caller's `append`."""
        sequence.computed += 1
        sequence.drafted += len(draft)
        first: Outcome = outcomes[0]
        if isinstance(first, list):  # The device has drawn, so it is known already what was right.
            for token, drawn in zip(draft, outcomes[1:], strict=True):
                if token != first[-1]:
                    break
                first += drawn
            sequence.computed += len(first) - 1
            sequence.accepted += len(first) - 1
            self._slots.assign(sequence._table, len(draft), first[:-1])
        else:
            sequence._tentative = len(draft)
            sequence._ahead.extend(zip(draft, outcomes[1:], strict=True))
        if not sequence._tentative:
            self._slots.commit(sequence._table)
        return first


def _propose(sequence: Sequence, costs: StepCosts) -> Draft:
    """A sequence with a grammar mask gets no draft, since later positions' masks are unknown."""
    if sequence._drafter is None or sequence._mask is not None:
        return Draft([], [])
    start = time.perf_counter()
    draft = sequence._drafter.propose(sequence._tokens, costs)
    sequence.seconds += time.perf_counter() - start
    return draft
