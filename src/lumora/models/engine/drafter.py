"""Guessing one sequence's next tokens, from its own text or with a draft model."""

from collections.abc import Collection, Hashable, Sequence
from itertools import chain, islice
from typing import NamedTuple, Protocol

from lumora.models.engine.draft_policy import LOOKUP_PRIORS, MIN_CHANCE, Acceptance, StepCosts
from lumora.models.engine.lookup import TextLookup
from lumora.models.engine.sizes import MAX_DRAFT


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # The probability that each token and all before it are accepted.


class DraftSource(Protocol):
    """A drafter that is slower than prompt lookup, such as a draft model."""

    def propose(
        self, text: Sequence[Hashable], limit: int, costs: StepCosts, fallback: Draft
    ) -> Draft:
        """Up to `limit` tokens, or `fallback` if it does not expect to do better than that."""

    def close(self) -> None: ...


class Drafter:
    """Drafts for one sequence, which ends at `max_length` tokens or at one of `end_ids`.

    `source` is an encoder's input, which the answer may quote. With `is_requested`, the program
    for checking is compiled for the first draft, without waiting until that is worthwhile.
    """

    def __init__(
        self,
        max_length: int,
        vocab_size: int,
        end_ids: Collection[int] = (),
        source: Sequence[int] = (),
        model: DraftSource | None = None,
        is_requested: bool = False,
    ) -> None:
        self.max_length, self.is_requested = max_length, is_requested
        self._vocab_size, self._end_ids, self._source = vocab_size, end_ids, source
        self._model, self._acceptance = model, Acceptance(LOOKUP_PRIORS)
        self._lookup, self._length = TextLookup(), 0
        self.streak = 0  # How many of the latest tokens the lookup had guessed.

    def read(self, text: Sequence[Hashable]) -> None:
        """Takes in the new tokens. Each scores the lookup's guess, whether or not that was used."""
        if not self._length:  # The None keeps a match from running on from source to text.
            self._lookup, self._length = TextLookup(chain(self._source, [None], text)), len(text)
        lookup = self._lookup
        for token in text[self._length :]:
            is_right = next(lookup.continuation(), None) == token
            if lookup.match_length:
                self._acceptance.record(lookup.match_length, is_right)
            self.streak = self.streak + 1 if is_right else 0
            lookup.add(token)
        self._length = len(text)

    def propose(self, text: Sequence[Hashable], costs: StepCosts) -> Draft:
        """What may follow `text`, which it has `read`."""
        limit = max(min(MAX_DRAFT, self.max_length - len(text) - 1), 0)
        draft = self._look_up(limit)
        if self._model and limit:
            draft = self._model.propose(text, limit, costs, draft)
        for count, token in enumerate(draft.tokens):
            if token >= self._vocab_size or token in self._end_ids:  # Nothing would follow it.
                return Draft(draft.tokens[:count], draft.chances[:count])
        return draft

    def close(self) -> None:
        if self._model:
            self._model.close()

    def _look_up(self, limit: int) -> Draft:
        draft, chance = Draft([], []), 1.0
        guesses = islice(self._lookup.continuation(), limit)
        for match_length, token in enumerate(guesses, self._lookup.match_length):
            chance *= self._acceptance.rate(match_length)
            if chance < MIN_CHANCE or not isinstance(token, int):
                break
            draft.tokens.append(token)
            draft.chances.append(chance)
        return draft
