"""A small Llama in one launch, against Transformers."""

import numpy as np
import pytest
import torch
from support.tiny_llama import (
    random_ids,
    reference_greedy,
    reference_logits,
    relative_error,
    save_llama,
)

from lumora.models import load


@pytest.mark.long_when_emulated
def test_logits_at_several_lengths_and_greedy_tokens(tmp_path, device):
    model = load(save_llama(tmp_path), device=device)
    for count in (1, 2, 40, 259):
        ids = random_ids(count, count)
        assert relative_error(model.logits(ids), reference_logits(tmp_path, ids)) < 1e-5
    ids = random_ids(7)
    assert list(model.generate(ids, max_tokens=12, ignore_eos=True)) == reference_greedy(
        tmp_path, ids, 12
    )


@pytest.mark.parametrize(
    "options",
    [pytest.param({"quantize": "q4"}, marks=pytest.mark.slow), {"activations": "bfloat16"}],
    ids=str,
)
def test_narrow_forms_agree_with_the_interpreter(tmp_path, cuda, options):
    """A rounding may fall the other way, and move the later rows: only the best is held tightly."""
    save_llama(
        tmp_path, dtype=torch.bfloat16, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    models, ids = (
        [load(tmp_path, device=d, context=32, **options) for d in (cuda, "reference")],
        random_ids(20),
    )
    found, expected = (model.logits(ids) for model in models)
    errors = [relative_error(*rows) for rows in zip(found, expected, strict=True)]
    assert np.min(errors) < 1e-5 and np.max(errors) < 3e-2
    first, second = (
        list(model.generate(ids[:1], max_tokens=3, ignore_eos=True)) for model in models
    )
    assert first == second
