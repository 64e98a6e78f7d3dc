"""Draws against the distributions that Transformers' logits processors define."""

import numpy as np
import pytest
from support.distributions import assert_drawn_from, expected_distribution

from lumora import LumoraError
from lumora.models import Sampler

DRAWS = 5000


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
        {"temperature": 2.0, "top_p": 0.9, "min_p": 0.2},
        {"temperature": 1.0, "typical_p": 0.5, "epsilon_cutoff": 0.02},
        {"temperature": 1.0, "eta_cutoff": 0.05},
    ],
    ids=str,
)
def test_distribution(size, settings):
    logits = np.random.default_rng(size).normal(100, 2.5, size).astype(np.float32)
    logits[3] = -np.inf
    expected = expected_distribution(logits, **settings)
    sampler = Sampler(**settings, seed=0)
    assert_drawn_from([sampler(logits) for _ in range(DRAWS)], expected)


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
        *[(name, 2) for name in ("min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")],
        *[("seed", x) for x in (-1, 0.5)],
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(LumoraError, match=f"^{name} must be .* not {value!r}$"):
        Sampler(**{name: value})
