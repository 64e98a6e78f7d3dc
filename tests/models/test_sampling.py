"""Draws against the distributions that Transformers' logits processors define."""

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lumora import LumoraError
from lumora.models import Sampler

DRAWS = 5000


def expected_distribution(logits, temperature, top_k=None, top_p=None):
    scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(logits[None]).double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = scores if top_p is None else TopPLogitsWarper(top_p)(None, scores)
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize("size", [7, 700])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.3},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 1.0, "top_k": 10**6},
        {"temperature": 1.0, "top_p": 0.8},
        {"temperature": 1.0, "top_p": 0.99},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 3.0, "top_k": 400, "top_p": 0.5},
    ],
    ids=str,
)
def test_distribution(size, settings):
    logits = np.random.default_rng(size).normal(100, 2.5, size).astype(np.float32)
    logits[3] = -np.inf
    expected = expected_distribution(logits, **settings)
    sampler = Sampler(**settings, seed=0)
    counts = np.bincount([sampler(logits) for _ in range(DRAWS)], minlength=size)
    assert not counts[expected == 0].any()
    assert counts[expected * DRAWS > 15].all()
    # The Kolmogorov-Smirnov bound at 1 in 1,000, with tokens in order of likelihood.
    gaps = (counts / DRAWS - expected)[np.argsort(expected)].cumsum()
    assert np.abs(gaps).max() < 1.95 / DRAWS**0.5


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-5])
def test_a_cold_sampler_takes_the_likeliest(temperature):
    assert Sampler(temperature)(np.array([1, 5e4, -3e4, 2], np.float32)) == 1


def test_top_p_sorts_only_the_likely_tokens(monkeypatch):
    logits = np.random.default_rng(0).normal(0, 2, 50000).astype(np.float32)
    logits[:20] += 16
    sizes, argsort = [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda x: sizes.append(len(x)) or argsort(x))
    assert Sampler(1.0, top_p=0.9, seed=0)(logits) < 20
    assert max(sizes) <= 20


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_reported(temperature):
    with pytest.raises(LumoraError, match="a logit of nan"):
        Sampler(temperature)(np.array([1, np.nan], np.float32))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", x) for x in (-1, float("nan"), float("inf"), "1")],
        *[("top_k", x) for x in (-1, 2.5)],
        *[("top_p", x) for x in (-0.1, 90, float("nan"))],
        *[("seed", x) for x in (-1, 0.5)],
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(LumoraError, match=f"^{name} must be .* not {value!r}$"):
        Sampler(**{name: value})
