"""Drafting with a small model, which follows the sequence in an engine of its own."""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from lumora.models.engine import draft_policy as policy
from lumora.models.engine.drafter import Draft
from lumora.models.engine.encoder_step import EncoderInput
from lumora.models.engine.scheduler import Engine
from lumora.models.engine.sequence import Sequence as EngineSequence

_TRIAL_TOKENS = 2  # The first comes with catching up, so a second is needed to time a step.


class _Guess(NamedTuple):
    token: int
    probability: float
    seconds: float | None  # Of its step. The first guess has none, as it may follow a prefill.


class ModelDrafter:
    """Drafts greedily with the model in `engine`, for as long as each token is worth its time.

    `agree` gives every rank of a mesh the same value.
    """

    def __init__(
        self,
        engine: Engine,
        context: int,
        vocab_size: int,
        owner: Hashable,
        source: EncoderInput | None,
        agree: Callable[[Any], Any],
    ) -> None:
        self._engine, self._context, self._vocab_size = engine, context, vocab_size
        self._owner, self._source, self._agree = owner, source, agree
        self._sequence: EngineSequence | None = None
        self._by_probability = policy.Acceptance(policy.MODEL_PRIORS)
        self._overall = policy.Acceptance(policy.MODEL_PRIOR)
        self._seconds = deque[float](maxlen=3)
        self._unscored, self._drafted_at = list[_Guess](), 0
        self._retry, self._has_stopped = policy.FIRST_RETRY, False

    def propose(
        self, text: Sequence[Hashable], limit: int, costs: policy.StepCosts, fallback: Draft
    ) -> Draft:
        self._score(text)
        rate, limit = self._overall.rate(0), min(limit, self._context - len(text) + 1)
        if self._has_stopped or limit < 1 or (fallback.chances and fallback.chances[0] >= rate):
            return fallback
        if self._seconds and rate > self._price(costs):
            self._retry = policy.FIRST_RETRY
            return self._draft(text, limit, costs, is_trial=False) or fallback
        if self._seconds:
            if self._price(costs) >= 1 or len(text) < self._drafted_at + self._retry:
                return fallback
            self._retry = min(2 * self._retry, policy.LAST_RETRY)
        return self._draft(text, min(limit, _TRIAL_TOKENS), costs, is_trial=True) or fallback

    def close(self) -> None:
        if self._sequence is not None:
            self._sequence.close()

    def _price(self, costs: policy.StepCosts) -> float:
        return costs.price(min(self._seconds))

    def _score(self, text: Sequence[Hashable]) -> None:
        """A guess that follows a wrong one says nothing about the model."""
        for guess, token in zip(self._unscored, text[self._drafted_at :], strict=False):
            self._by_probability.record(guess.probability, guess.token == token)
            self._overall.record(0, guess.token == token)
            if guess.token != token:
                break
        self._unscored = []

    def _draft(
        self, text: Sequence[Hashable], limit: int, costs: policy.StepCosts, is_trial: bool
    ) -> Draft | None:
        draft, chance, self._drafted_at = Draft([], []), 1.0, len(text)
        with self._engine.lock, closing(self._guesses(text)) as guesses:
            while len(draft.tokens) < limit and (guess := self._agree(next(guesses, None))):
                if guess.seconds is not None:
                    self._seconds.append(guess.seconds)
                chance *= self._by_probability.rate(guess.probability)
                self._unscored.append(guess)
                draft.tokens.append(guess.token)
                draft.chances.append(chance)
                if not (is_trial or self._is_worth_extending(draft, self._price(costs))):
                    break
        self._has_stopped = not draft.tokens
        return draft if draft.tokens else None

    def _is_worth_extending(self, draft: Draft, price: float) -> bool:
        """Whether one more token would raise the tokens that the step gives for its cost."""
        speedup = (1 + sum(draft.chances)) / (1 + len(draft.tokens) * price)
        return draft.chances[-1] * self._overall.rate(0) > price * max(speedup, 1)

    def _guesses(self, text: Sequence[Hashable]) -> Generator[_Guess, None, None]:
        """Greedy tokens. There are none if the model cannot read the text, or fails on it."""
        sequence, seconds = self._catch_up(text), None
        logits = None if sequence is None else sequence._logits
        while sequence is not None and logits is not None:
            token = int(logits.argmax())
            if not np.isfinite(logits[token]):
                return
            yield _Guess(token, 1 / float(np.exp(logits - logits[token]).sum()), seconds)
            start = time.perf_counter()
            logits = self._engine.speculator.look_ahead(sequence, token)
            seconds = time.perf_counter() - start

    def _catch_up(self, text: Sequence[Hashable]) -> EngineSequence | None:
        sequence = self._sequence
        unread = text[0 if sequence is None else len(sequence) :]
        tokens = [x for x in unread if isinstance(x, int) and x < self._vocab_size]
        if len(tokens) < len(unread):
            return None
        if sequence is None:
            sequence = self._sequence = self._engine.add([*tokens], self._owner, None, self._source)
            tokens = []
        for count, token in enumerate(tokens, 1):
            # After a draft that was all right, two decode steps are quicker than one of prefill.
            if count == len(tokens) and sequence._pending == 1:
                self._run(sequence)
            sequence.append(token)
        self._run(sequence)
        self._engine.speculator.confirm(sequence)
        return sequence

    def _run(self, sequence: EngineSequence) -> None:
        while not sequence.is_ready:
            self._engine.step()
