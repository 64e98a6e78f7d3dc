"""Speculation that does not depend on the clock, with drafts that a test chooses."""

import numpy as np

from lumora.models.engine.draft_policy import StepCosts
from lumora.models.engine.drafter import Draft, Drafter
from lumora.models.engine.sizes import MAX_DRAFT


def make_drafts_free(monkeypatch):
    monkeypatch.setattr(StepCosts, "added", lambda *_: 0.0)
    monkeypatch.setattr(StepCosts, "price", lambda *_: 0.0)


def draft_with(monkeypatch, guess):
    """`guess(text)` gives the tokens to check after a text."""

    def propose(drafter, text, _):
        tokens = guess(text)[: max(min(MAX_DRAFT, drafter.max_length - len(text) - 1), 0)]
        return Draft(tokens, [1.0] * len(tokens))

    make_drafts_free(monkeypatch)
    monkeypatch.setattr(Drafter, "propose", propose)


def draft_from(monkeypatch, texts, wrong=0.2):
    """Drafts follow one of `texts`, but for that share of their tokens."""
    random = np.random.default_rng(0)

    def guess(text):
        rest = next(x for x in texts if x[: len(text)] == text)[len(text) :]
        return [token ^ int(random.random() < wrong) for token in rest[: random.integers(1, 9)]]

    draft_with(monkeypatch, guess)


def watch_sequences(monkeypatch, model):
    """A list that gets each sequence that is added to the model's engine."""
    sequences, add = [], model.engine.add

    def watched(*arguments):
        sequences.append(add(*arguments))
        return sequences[-1]

    monkeypatch.setattr(model.engine, "add", watched)
    return sequences
