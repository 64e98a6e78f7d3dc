"""The distributions that Transformers' logits processors define, and a test of draws from them."""

import numpy as np
import torch
import transformers

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


def expected_distribution(logits, **settings):
    scores = torch.tensor(logits[None]).double()
    for name, warper in WARPERS.items():
        scores = warper(settings[name])(None, scores) if name in settings else scores
    return scores[0].softmax(0).numpy()


def assert_drawn_from(tokens, expected):
    draws, counts = len(tokens), np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    assert counts[expected * draws > 15].all()
    # The Kolmogorov-Smirnov bound at 1 in 1,000, with tokens in order of likelihood.
    gaps = (counts / draws - expected)[np.argsort(expected)].cumsum()
    assert np.abs(gaps).max() < 1.95 / draws**0.5
