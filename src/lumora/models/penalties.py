"""Lowering the logits of tokens that a sequence already has, or that are ruled out."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lumora.models.sampling_settings import SamplingSettings


class Penalties:
    """The penalties of one sequence, whose prompt counts too. `add` each token that follows it."""

    def __init__(self, settings: SamplingSettings, prompt: Iterable[int]) -> None:
        self._settings = settings
        bans_tokens = settings.no_repeat_ngram_size or settings.suppress_tokens
        has_penalty = settings.repetition_penalty != 1 or settings.repeat_penalty != 1
        self.is_neutral = not has_penalty and not bans_tokens
        self._tokens: list[int] = []
        self._seen: set[int] = set()
        self._followers = defaultdict[tuple[int, ...], set[int]](set)  # By the start of an n-gram.
        if not self.is_neutral:
            for token in prompt:
                self.add(token)

    def add(self, token: int) -> None:
        if 0 < self._settings.no_repeat_ngram_size <= len(self._tokens) + 1:
            self._followers[self._ngram_start()].add(token)
        self._tokens.append(token)
        self._seen.add(token)

    def __call__(self, given: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.is_neutral:
            return given
        settings, logits = self._settings, given.copy()
        _penalise(logits, self._seen, settings.repetition_penalty)
        if window := settings.repeat_last_n:
            recent = self._seen if window < 0 else self._tokens[-window:]
            _penalise(logits, recent, settings.repeat_penalty)
        if 0 < settings.no_repeat_ngram_size <= len(self._tokens):
            logits[list(self._followers.get(self._ngram_start(), ()))] = -np.inf
        logits[[x for x in settings.suppress_tokens if 0 <= x < len(logits)]] = -np.inf
        return logits

    def _ngram_start(self) -> tuple[int, ...]:
        """The tokens that the next one would make an n-gram with."""
        return tuple(self._tokens[len(self._tokens) + 1 - self._settings.no_repeat_ngram_size :])


def _penalise(logits: NDArray[np.float32], tokens: Iterable[int], factor: float) -> None:
    if factor != 1:
        ids = np.fromiter(tokens, np.intp)
        logits[ids] *= np.where(logits[ids] > 0, 1 / factor, factor)
